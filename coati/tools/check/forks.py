"""A fork is a request that does not continue an earlier one. It begins a new row, whose context is read again."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from coati.data import Codec
from coati.data.conversation import common_start
from coati.tools.check.findings import Finding, section
from coati.trajectory import Trajectory

AROUND = 12  # tokens that are shown on each side of a difference
MOST_SHOWN = 20

_ADVICE = (
    "Nothing is trained wrongly, but each fork costs time. Side calls and summaries need theirs. Otherwise, send "
    "earlier messages and the tools back unchanged, and keep the time out of the system prompt. A stop string that "
    "is cut from a reply, or a chat template that drops earlier thoughts, also makes forks."
)


class Fork(NamedTuple):
    call: int  # from 0, as is `nearest`
    nearest: int  # the earlier call that, with its reply, starts most like it
    prompt: list[int]
    earlier: list[int]

    @property
    def shared(self) -> int:
        return common_start(self.prompt, self.earlier)

    @property
    def cost(self) -> int:
        """The tokens of its prompt that the update cannot share with another row."""
        return len(self.prompt) - self.shared


def forks_of(sample: Trajectory) -> Iterator[Fork]:
    """In the order of the calls."""
    places = [(row, place) for row in sample.rows for place in row.trained]
    numbers = sample.turn_numbers or range(len(sample.turn_lengths))
    turns = {}  # each call's prompt and all its tokens, and whether it begins a row
    for number, written, length in zip(
        numbers, accumulate(sample.turn_lengths, initial=0), sample.turn_lengths, strict=False
    ):
        row, start = places[written]
        turns[number] = row.tokens[:start], row.tokens[: start + length], start == row.trained[0]
    for call, (prompt, _, begins_row) in sorted(turns.items()):
        if begins_row and (earlier := [number for number in turns if number < call]):
            nearest = max(earlier, key=lambda number: (*_likeness(prompt, turns[number][1]), number))
            yield Fork(call, nearest, prompt, turns[nearest][1])


def _likeness(prompt: list[int], earlier: list[int]) -> tuple[int, int]:
    """The common start counts first. After a changed system prompt, it ties a dialogue with every side call."""
    return common_start(prompt, earlier), len(set(pairwise(prompt)) & set(pairwise(earlier)))


def explained_forks(samples: Sequence[Trajectory], codec: Codec) -> list[str]:
    """A section of the report, if there are forks. Those that read alike are shown once."""
    found = [(sample, fork) for sample in samples for fork in forks_of(sample)]
    if not found:
        return []
    alike: dict[tuple[str, ...], list[tuple[Trajectory, Fork]]] = {}
    for sample, fork in found:
        alike.setdefault(_difference(fork, codec), []).append((sample, fork))
    lines: list[Finding] = []
    for difference, members in list(alike.items())[:MOST_SHOWN]:
        (sample, fork), others = members[0], f", and {len(members) - 1} more like it" * (len(members) > 1)
        place = f"call {fork.call + 1} leaves call {fork.nearest + 1} after {fork.shared} tokens"
        lines.append((f"sample {sample.index + 1}", f"{place}, which costs {fork.cost} tokens{others}", ""))
        lines += [("", text, "") for text in difference]
    if (unshown := len(alike) - MOST_SHOWN) > 0:
        lines.append(("", f"and {unshown} other forks", ""))
    cost, total = sum(fork.cost for _, fork in found), sum(len(row.tokens) for one in samples for row in one.rows)
    lines.append(("in all", f"{len(found)} forks cost {cost} tokens, of the {total} in all rows", _ADVICE))
    return [section("Forks: requests that do not continue an earlier one", lines)]


def _difference(fork: Fork, codec: Codec) -> tuple[str, ...]:
    if not fork.cost:
        return ("it asks again what was asked before, as a retry or a further choice does",)
    start, end = max(0, fork.shared - AROUND), fork.shared + AROUND
    parts = fork.prompt[start : fork.shared], fork.earlier[fork.shared : end], fork.prompt[fork.shared : end]
    both, earlier, now = (codec.tokenizer.decode(list(map(int, tokens))) for tokens in parts)
    return f"both have    {both!r}", f"then it was  {earlier!r}", f"but now is   {now!r}"
