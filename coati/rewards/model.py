import logging
import math
from collections.abc import Sequence

from jinja2 import TemplateError

from coati.batch import Row
from coati.config.lengths import Limit
from coati.data import Codec, Conversation
from coati.data.fitting import Encode, cut_off_sooner, excess, uncut
from coati.distributed.workers import Pending
from coati.errors import UserError, brief
from coati.rewards.base import Reward, conversation_of
from coati.strategies import Handle
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)


class ModelReward(Reward):
    """A reward model always gets text, and encodes it as it did in training.

    A text that it cannot read whole scores NaN, which leaves its sample out, unless the `limit` cuts.
    """

    def __init__(self, engine: Handle, codec: Codec, limit: Limit) -> None:
        self.engine, self.codec, self.limit = engine, codec, limit
        self.too_long = 0  # texts so far, on all ranks

    def __call__(self, completions: Sequence[Trajectory]) -> list[float]:
        return self.start(completions)()

    def start(self, completions: Sequence[Trajectory]) -> Pending[list[float]]:
        texts = [(conversation_of(trajectory), trajectory.ended) for trajectory in completions]
        return self._start(texts, self.codec.whole)

    def score(self, conversations: Sequence[Conversation], encode: Encode | None = None) -> list[float]:
        return self._start([(conversation, True) for conversation in conversations], encode or self.codec.whole)()

    def _start(self, texts: Sequence[tuple[Conversation, bool]], encode: Encode) -> Pending[list[float]]:
        """Each text comes with whether its reply has ended."""
        with self.engine.world.sync_errors():
            try:
                read = [self._read(conversation, ended, encode) for conversation, ended in texts]
            except TemplateError as error:
                problem = f"The chat template of --rm_path refuses a dialogue: {brief(error)}"
                raise UserError(f"{problem}. Change the prompts to suit it.") from None
        too_long = sum(self.engine.world.gather(sum(is_too_long for _, is_too_long in read)))
        if too_long and not self.too_long:
            fate = "are shortened" if self.limit.cuts else "get no score and are left out"
            log.warning("The reward model reads at most %s tokens, so longer texts %s.", self.limit.tokens, fate)
        self.too_long += too_long
        pending = self.engine.start_infer([Row.scored(tokens) for tokens, _ in read if tokens is not None])

        def scores() -> list[float]:
            found = iter(pending())
            return [math.nan if tokens is None else next(found).item() for tokens, _ in read]

        return scores

    def _read(self, conversation: Conversation, ended: bool, encode: Encode) -> tuple[list[int] | None, bool]:
        """The tokens to score, if there are any, and whether the text counts as too long."""
        if self.limit.cuts:
            lost, cut = excess(conversation, encode, self.limit.tokens)
            return cut, lost > 0
        tokens = uncut(conversation, encode, self.limit.tokens)
        if tokens is None and not ended:
            # A reply that filled the context is a few tokens too long here. Without a score it goes unpunished.
            tokens = cut_off_sooner(conversation, encode, self.limit.tokens)
        return tokens, tokens is None
