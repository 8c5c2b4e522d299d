"""What is logged of a batch of trajectories."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from statistics import StatisticsError, correlation, fmean
from typing import Any

from coati.config.lengths import Lengths
from coati.config.tasks import DEFAULT_TASK
from coati.runs.samples import logged_images, strict_json
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

MOST_COLUMN_LENGTH = 10_000  # characters; every sample of a group repeats its row's columns


def is_tied(group: Sequence[Trajectory]) -> bool:
    """Whether a prompt's samples all got the same reward, before shaping: length alone says nothing of the task."""
    return len({trajectory.reward for trajectory in group if trajectory.is_finite}) < 2


def logged_samples(trajectories: Sequence[Trajectory], group_size: int) -> list[dict[str, Any]]:
    """The lines of samples.jsonl for whole groups, without their `step`. They hold only the types of JSON."""
    return [_logged_sample(trajectory, place // group_size) for place, trajectory in enumerate(trajectories)]


def _logged_sample(trajectory: Trajectory, group: int) -> dict[str, Any]:
    line: dict[str, Any] = {"task": trajectory.task, "group": group}
    line |= {"prompt": trajectory.prompt, "completion": trajectory.text, "reward": trajectory.reward}
    line["reward_parts"] = trajectory.reward_parts
    line["advantage"] = trajectory.advantages.double().mean().item()  # NaN for a sample that was not trained on
    line["columns"] = {name: strict_json(value, MOST_COLUMN_LENGTH) for name, value in trajectory.columns.items()}
    if not trajectory.ended:
        line["ended"] = False  # so that `coati sft` does not take it for a whole answer
    if trajectory.is_multi_turn:
        line["messages"] = trajectory.messages
        optional = "side_dialogues", "turn_rewards", "cut_off", "fault"
        line |= {name: value for name in optional if (value := getattr(trajectory, name))}
    line |= logged_images(trajectory)
    taken = {*line, "step"}
    line |= {f"extra/{name}" if name in taken else name: value for name, value in trajectory.extras.items()}
    return strict_json(line) | {"reward": trajectory.reward}  # a callback can do sums with NaN, but not with None


def report_cut_off(share: float, lengths: Lengths) -> None:
    """Say what share of the replies met a limit before they ended."""
    if not share:
        log.info("No reply was cut off.")
        return
    limits = f"--max_new_tokens is {lengths.reply}, and --max_seq_len is {lengths.total}"
    log.warning("%.3g%% of the replies were cut off before they ended (%s).", 100 * share, limits)


def summarize_tasks(played: Sequence[Trajectory], names: Sequence[str]) -> dict[str, float]:
    """The metrics of all samples, and in a run with named tasks those of each, as `task/NAME/...`."""
    metrics = summarize(played)
    for name in names if names != [DEFAULT_TASK] else ():
        samples = [trajectory for trajectory in played if trajectory.task == name]
        of_task = {"samples": len(samples), **(summarize(samples) if samples else {})}
        metrics |= {f"task/{name}/{key}": value for key, value in of_task.items()}
    return metrics


def summarize(played: Sequence[Trajectory]) -> dict[str, float]:
    """Means over the samples, and counts of those that were left out."""
    trajectories = [trajectory for trajectory in played if not trajectory.fault]
    first, finite = (trajectories or played)[0], [trajectory for trajectory in trajectories if trajectory.is_finite]
    has_turns = any(trajectory.is_multi_turn for trajectory in played)
    rewards = [trajectory.reward for trajectory in finite]
    columns: dict[str, Sequence[float]] = {"reward": rewards}
    if first.reference_log_probs is not None:
        columns["kl"] = [trajectory.kl for trajectory in finite]
    columns["entropy"] = [entropy for trajectory in finite for entropy in trajectory.entropies.tolist()]
    columns["response_length"] = [trajectory.length for trajectory in trajectories]
    columns["eos_rate"] = [trajectory.ended for trajectory in trajectories]
    if has_turns:
        columns["turns"] = [len(trajectory.turn_lengths) for trajectory in trajectories]
        columns["tool_calls"] = [len(trajectory.calls) for trajectory in trajectories]
        columns["tool_errors"] = [sum(bool(call.error) for call in trajectory.calls) for trajectory in trajectories]
    if first.sampler_log_probs is not None:
        columns["rollout_gap"] = [gap for trajectory in finite for gap in trajectory.sampler_gaps.abs().tolist()]
    for name in dict.fromkeys(name for trajectory in trajectories for name in trajectory.reward_parts):
        parts = (trajectory.reward_parts.get(name, math.nan) for trajectory in finite)
        columns[f"reward/{name}"] = list(filter(math.isfinite, parts))
    metrics = {key: fmean(values) if values else math.nan for key, values in columns.items()}
    metrics |= {"reward_min": min(rewards, default=math.nan), "reward_max": max(rewards, default=math.nan)}
    with suppress(StatisticsError):  # it is undefined where either is constant
        metrics["reward_length_correlation"] = correlation(rewards, [trajectory.length for trajectory in finite])
    if has_turns:
        metrics["dropped_samples"] = len(played) - len(trajectories)
    return {**metrics, "non_finite_samples": len(trajectories) - len(finite)}
