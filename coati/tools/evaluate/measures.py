"""One prompt's samples -> its measures."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from coati.config.comparing import reaches
from coati.tools.evaluate.estimates import pass_at_k
from coati.trajectory import Trajectory

Measures = dict[str, float]


def measure(group: Sequence[Trajectory], pass_threshold: float | None) -> Measures:
    """What no sample tells is left out. A sample without a reward does not pass. No threshold means no reward."""
    intact = [own for own in group if not own.fault]
    columns: dict[str, Sequence[float]] = {}
    if pass_threshold is not None:
        columns["reward"] = [own.reward for own in intact]
        for name in intact[0].reward_parts if intact else ():
            columns[f"reward/{name}"] = [own.reward_parts[name] for own in intact]
        passed = sum(math.isfinite(own.reward) and reaches(own.reward, pass_threshold) for own in intact)
        for k in sorted({*(2**power for power in range(len(group).bit_length())), len(group)}):
            columns[f"pass@{k}"] = [pass_at_k(len(group), passed, k)]
    columns["response_length"] = [own.length for own in intact]
    columns["eos_rate"] = [own.ended for own in intact]
    bigrams = [bigram for own in intact for bigram in pairwise(own.completion_ids)]
    columns["distinct_bigrams"] = [len(set(bigrams)) / len(bigrams)] if bigrams else []
    if group[0].is_multi_turn:
        columns["turns"] = [len(own.turn_lengths) for own in intact]
        columns["tool_calls"] = [len(own.calls) for own in intact]
        columns["tool_errors"] = [sum(bool(call.error) for call in own.calls) for own in intact]
    finite = {key: list(filter(math.isfinite, values)) for key, values in columns.items()}
    return {key: fmean(values) for key, values in finite.items() if values}
