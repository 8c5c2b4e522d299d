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
    intact = [sample for sample in group if not sample.fault]
    columns: dict[str, Sequence[float]] = {}
    if pass_threshold is not None:
        columns["reward"] = [sample.reward for sample in intact]
        for name in intact[0].reward_parts if intact else ():
            columns[f"reward/{name}"] = [sample.reward_parts[name] for sample in intact]
        passed = sum(math.isfinite(sample.reward) and reaches(sample.reward, pass_threshold) for sample in intact)
        for k in sorted({*(2**power for power in range(len(group).bit_length())), len(group)}):
            columns[f"pass@{k}"] = [pass_at_k(len(group), passed, k)]
    columns["response_length"] = [sample.length for sample in intact]
    columns["eos_rate"] = [sample.ended for sample in intact]
    bigrams = [bigram for sample in intact for bigram in pairwise(sample.completion_ids)]
    columns["distinct_bigrams"] = [len(set(bigrams)) / len(bigrams)] if bigrams else []
    if group[0].is_multi_turn:
        columns["turns"] = [len(sample.turn_lengths) for sample in intact]
        columns["tool_calls"] = [len(sample.calls) for sample in intact]
        columns["tool_errors"] = [sum(bool(call.error) for call in sample.calls) for sample in intact]
    finite = {key: list(filter(math.isfinite, values)) for key, values in columns.items()}
    return {key: fmean(values) for key, values in finite.items() if values}
