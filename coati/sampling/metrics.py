"""What is logged of a batch of trajectories."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from statistics import StatisticsError, correlation, fmean
from typing import Any

from coati.config.lengths import Lengths
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)


def is_tied(group: Sequence[Trajectory]) -> bool:
    """Whether a prompt's samples all got the same reward, before shaping: length alone says nothing of the task."""
    return len({trajectory.reward for trajectory in group if trajectory.is_finite}) < 2


def logged_sample(trajectory: Trajectory) -> dict[str, Any]:
    """A line of samples.jsonl."""
    line = {"prompt": trajectory.prompt, "completion": trajectory.text, "reward": trajectory.reward}
    if not trajectory.ended:
        line["ended"] = False  # so that `coati sft` does not take it for a whole answer
    if trajectory.is_multi_turn:
        line["messages"] = trajectory.messages
        line |= {name: value for name in ("turn_rewards", "cut_off", "fault") if (value := getattr(trajectory, name))}
    return line | {name: value for name, value in trajectory.extras.items() if name not in (*line, "step")}


def report_cut_off(share: float, lengths: Lengths) -> None:
    """Say what share of the replies met a limit before they ended."""
    if not share:
        log.info("No reply was cut off.")
        return
    limits = f"--max_new_tokens is {lengths.reply}, and --max_seq_len is {lengths.total}"
    log.warning("%.3g%% of the replies were cut off before they ended (%s).", 100 * share, limits)


def summarize(played: Sequence[Trajectory]) -> dict[str, float]:
    """Means over the samples, and counts of those that were left out."""
    trajectories = [trajectory for trajectory in played if not trajectory.fault]
    first, finite = (trajectories or played)[0], [trajectory for trajectory in trajectories if trajectory.is_finite]
    rewards = [trajectory.reward for trajectory in finite]
    columns: dict[str, Sequence[float]] = {"reward": rewards}
    if first.reference_log_probs is not None:
        columns["kl"] = [trajectory.kl for trajectory in finite]
    columns["entropy"] = [entropy for trajectory in finite for entropy in trajectory.entropies.tolist()]
    columns["response_length"] = [trajectory.length for trajectory in trajectories]
    columns["eos_rate"] = [trajectory.ended for trajectory in trajectories]
    if first.is_multi_turn:
        columns["turns"] = [len(trajectory.turn_lengths) for trajectory in trajectories]
        columns["tool_calls"] = [len(trajectory.calls) for trajectory in trajectories]
        columns["tool_errors"] = [sum(bool(call.error) for call in trajectory.calls) for trajectory in trajectories]
    if first.sampler_log_probs is not None:
        columns["rollout_gap"] = [gap for trajectory in finite for gap in trajectory.sampler_gaps.abs().tolist()]
    for name in first.reward_parts:
        parts = (trajectory.reward_parts[name] for trajectory in finite)
        columns[f"reward/{name}"] = list(filter(math.isfinite, parts))
    metrics = {key: fmean(values) if values else math.nan for key, values in columns.items()}
    metrics |= {"reward_min": min(rewards, default=math.nan), "reward_max": max(rewards, default=math.nan)}
    with suppress(StatisticsError):  # it is undefined where either is constant
        metrics["reward_length_correlation"] = correlation(rewards, [trajectory.length for trajectory in finite])
    if first.is_multi_turn:
        metrics["dropped_samples"] = len(played) - len(trajectories)
    return {**metrics, "non_finite_samples": len(trajectories) - len(finite)}
