"""Length limits, once the settings and the models' contexts have decided them."""

from dataclasses import dataclass
from typing import NamedTuple


class Limit(NamedTuple):
    """The most tokens in a text. A longer one is left out, unless the user has asked for it to be cut."""

    tokens: int
    cuts: bool


@dataclass(frozen=True)
class Lengths:
    """The limits of a run that samples. A reply ends at `reply` tokens, or where its trajectory reaches `total`."""

    prompt: Limit
    reply: int  # in one turn
    total: int  # in a prompt and all that follows it
    ptx: Limit  # for a row of --pretrain_dataset

    def reach(self, longest_prompt: int | None) -> int:
        """The most tokens in a prompt and a single reply. None stands for unknown prompts, or for several turns."""
        return self.total if longest_prompt is None else min(self.total, longest_prompt + self.reply)
