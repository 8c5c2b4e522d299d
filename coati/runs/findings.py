"""What is going wrong in an RL run, in plain words. Each rule reads only the run's first and latest episodes."""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coati.config.rl import MAX_KL, usual_max_kl
from coati.migration import with_reward_range

WINDOW = 5  # episodes. Their median is what counts, so that one odd batch raises nothing.
REACH = 10 * WINDOW  # how far from either end a task of small weight is looked for
NEAR = 0.1  # of the rewards' range: a mean that is so near to one end is taken to be there


@dataclass(frozen=True)
class Finding:
    key: str  # the rule's name, after `task/NAME/` if it is about one of several tasks
    message: str

    @property
    def is_fault(self) -> bool:
        return not self.key.endswith("task_is_solved")


def findings(metrics: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> list[Finding]:
    """What holds at the last of these lines of metrics.jsonl. The cost does not grow with their number."""
    if not metrics or "reward" not in metrics[-1]:
        return []
    run, names = _History(metrics, settings), task_names(metrics[-1])
    if len(names) < 2:
        found, _ = _apply(_RULES, run)
        return found
    found, explained_by_task = [], []
    for name in names:
        if (task := run.of_task(name)).lines:
            of_task, explained = _apply({key: rule for key, rule in _RULES.items() if key not in _OF_THE_RUN}, task)
            found += [Finding(task.prefix + finding.key, f"Task {name}: {finding.message}") for finding in of_task]
            explained_by_task.append(explained)
    explained = set.intersection(*explained_by_task) if explained_by_task else set()
    of_run, _ = _apply({key: _RULES[key] for key in _OF_THE_RUN if key not in explained}, run)
    return found + of_run


def task_names(keys: Iterable[str]) -> list[str]:
    """The tasks that these metrics are about."""
    matches = (re.fullmatch(r"(?:eval/)?task/([^/]+)/.+", key) for key in keys)
    return list(dict.fromkeys(match[1] for match in matches if match))


def _apply(rules: Mapping[str, Callable[["_History"], str | None]], run: "_History") -> tuple[list[Finding], set[str]]:
    """What these rules find, and the keys of all rules whose findings would only be symptoms of that."""
    found = {key: message for key, rule in rules.items() if (message := rule(run))}
    explained = {symptom for cause in found for symptom in _SYMPTOMS.get(cause, ())}
    return [Finding(key, message) for key, message in found.items() if key not in explained], explained


def advice_on_one_reward(reward: float) -> str:
    """What to do when every reply has earned the same `reward`."""
    check = "Try the reward on a reply that you know to be {}, because it may not read the replies as you think"
    if reward <= 0:
        cure = "use easier prompts, give partial credit, or run SFT on a few right replies first"
        return f"{check.format('right')}. If it is sound, the model never succeeds: {cure}."
    return f"If that is full marks, the model solves these prompts already: use harder ones. {check.format('wrong')}."


@dataclass(frozen=True)
class _History:
    """A run's metrics and settings. What is unknown is NaN, so a rule that lacks its metrics stays silent."""

    lines: Sequence[Mapping[str, Any]]
    settings: Mapping[str, Any]
    prefix: str = ""  # of a task's metrics

    def of_task(self, name: str) -> "_History":
        """The first and the latest episodes that had samples of this task, with its metrics and settings."""
        prefix = f"task/{name}/"
        lines = [line for line in _ends(self.lines, REACH) if _number(line.get(prefix + "samples")) > 0]
        listed = (task for task in self.settings.get("tasks") or () if isinstance(task, dict))
        return _History(lines, {**self.settings, **next((t for t in listed if t.get("name") == name), {})}, prefix)

    def early(self, key: str) -> float:
        return _median(self.lines[:WINDOW], self.prefix + key)

    def late(self, key: str) -> float:
        return _median(self.lines[-WINDOW:], self.prefix + key)

    def last(self, key: str) -> float:
        return _number(self.lines[-1].get(self.prefix + key))

    def setting(self, name: str, default: float = math.nan) -> float:
        value = _number(self.settings.get(name))
        return default if math.isnan(value) else value

    def ends(self, key: str) -> list[float]:
        """The values in the first and the latest episodes."""
        lines = with_reward_range(_ends(self.lines, WINDOW))
        return [value for line in lines if not math.isnan(value := _number(line.get(self.prefix + key)))]

    def standing(self) -> float:
        """Where the late reward lies between the lowest that a reply has earned (0) and the highest (1)."""
        low, high = min(self.ends("reward_min"), default=math.nan), max(self.ends("reward_max"), default=math.nan)
        return (self.late("reward") - low) / (high - low) if high > low else math.nan

    @property
    def learns_from_reward_alone(self) -> bool:
        return "teacher_kl" not in self.lines[-1]


def _reward_never_varies(run: _History) -> str | None:
    values = {*run.ends("reward_min"), *run.ends("reward_max")}
    ends_at_zero = run.last("reward") == 0 and len(run.lines) == run.setting("num_episodes")
    has_had_time = len(run.lines) >= WINDOW or ends_at_zero
    if not (has_had_time and values == {run.last("reward")} and run.learns_from_reward_alone):
        return None
    reward = run.last("reward")
    return f"Every reply earns a reward of {reward:g}, so the reward teaches nothing. {advice_on_one_reward(reward)}"


def _task_is_solved(run: _History) -> str | None:
    """Only a reward that has a ceiling can be reached. A reward model has none, and is gamed instead."""
    highest = {line.get(run.prefix + "reward_max") for line in run.lines[-WINDOW:]}
    has_ceiling = len(highest) == 1 and not run.settings.get("rm_path")
    if not (has_ceiling and run.standing() >= 1 - NEAR and run.learns_from_reward_alone):
        return None
    cure = "lower its weight" if run.prefix else "stop here"
    return (
        f"Nearly every reply earns the highest reward so far (the mean is {run.late('reward'):.3g}), so further "
        f"episodes teach little. If that is full marks, the task is solved: {cure}, or go on with harder prompts."
    )


def _runaway_kl(run: _History) -> str | None:
    most, target = run.setting("max_kl", MAX_KL), run.setting("kl_target")
    most = usual_max_kl(run.last("response_length")) if most == MAX_KL else most
    # The adaptive penalty overshoots its target at first. Without one, long replies may hold more KL than short ones.
    limit = 3 * target + 1 if target > 0 else max(20, min(most / 2, 1.5 * run.late("response_length")))
    if run.last("kl") > most and run.setting("kl_coef") != 0:
        kl = run.last("kl")
    elif not (kl := run.late("kl")) > limit:
        return None
    cure = "a shorter --kl_horizon, a higher --kl_coef" if target > 0 else "a higher --kl_coef, a --kl_target"
    return (
        f"KL is running away: the policy is {kl:.1f} nats a reply from where it started, so it may be gaming the "
        f"reward. Try {cure} or a lower --lr."
    )


def _entropy_collapse(run: _History) -> str | None:
    early, late = run.early("entropy"), run.late("entropy")
    # Learning a task well costs about two thirds of the entropy. A student is right to be as sure as its teacher.
    if not (late < 0.15 * early and run.learns_from_reward_alone):
        return None
    return (
        f"Entropy has collapsed from {early:.2g} to {late:.2g} nats a token: the policy gives nearly the same reply "
        "every time, and has stopped exploring. Try a higher --kl_coef or a lower --lr."
    )


def _replies_do_not_end(run: _History) -> str | None:
    early, late = run.early("eos_rate"), run.late("eos_rate")
    if not (late < early / 2 and early - late > 0.25):
        return None
    return (
        f"Replies have stopped ending: {late:.0%} end before they are cut off, against {early:.0%} at the start. "
        "Try a higher --missing_eos_penalty, or a higher --max_new_tokens if they are wanted and fit the context."
    )


def _replies_are_cut_off(run: _History) -> str | None:
    if not (ending := run.late("eos_rate")) < 0.5 or _replies_do_not_end(run):
        return None
    more = ", --max_turns or --max_seq_len" if run.prefix + "turns" in run.lines[-1] else ""
    return (
        f"Most replies are cut off: {1 - ending:.0%} reach their limit, so the reward judges unfinished text. Unless "
        f"that is meant, try a --missing_eos_penalty or, if the context has room, a higher --max_new_tokens{more}."
    )


def _groups_are_tied(run: _History) -> str | None:
    if not (tied := run.late("tied_groups")) > 0.5:
        return None
    is_greedy = run.setting("top_k") == 1
    advice = "--top_k 1 makes them all the same. Raise it, or use 0." if is_greedy else advice_on_ties(run.standing())
    return (
        f"Most groups are tied: in {tied:.0%} every reply has the same reward, and such a group teaches nothing. "
        f"{advice}"
    )


def advice_on_ties(standing: float) -> str:
    """`standing` says where the mean reward lies between the lowest (0) and the highest (1)."""
    if standing < 1 / 3:
        return "Most prompts are too hard. Try easier ones, a higher --group_size, or a reward with partial credit."
    if standing > 2 / 3:
        return "The model solves most prompts every time. Try harder ones, or --dynamic_sampling."
    return "Its prompt is too hard or too easy. Try a higher --group_size or --temperature, or --dynamic_sampling."


def _policy_barely_moves(run: _History) -> str | None:
    episodes = run.setting("num_episodes")
    has_had_time = len(run.lines) >= min(episodes, max(episodes / 2, 2 * WINDOW))
    if not (has_had_time and abs(kl := run.late("kl")) < 0.05) or run.setting("lr") == 0:
        return None
    return (
        f"The policy has barely moved: after {len(run.lines)} episodes it is {max(kl, 0):.3f} nats a reply from where "
        f"it started. Try a higher --lr{', or a lower --kl_coef' if run.setting('kl_coef') > 0 else ''}."
    )


def _reward_tracks_length(run: _History) -> str | None:
    early, late = run.early("response_length"), run.late("response_length")
    growth = late / early if early > 0 else math.nan
    correlation = run.late("reward_length_correlation")
    length_followed = (correlation > 0.7 and growth > 1.25) or (correlation < -0.7 and growth < 0.8)
    if not (length_followed or abs(correlation) > 0.9):
        return None
    winners, cure = ("longer", "a lower --max_new_tokens") if correlation > 0 else ("shorter", "a higher --kl_coef")
    return (
        f"The reward merely tracks length (correlation {correlation:.2f}): {winners} replies win, and their mean is "
        f"{late:.0f} tokens, against {early:.0f} at the start. Try {cure}, or a --reward_fn that corrects for length."
    )


def _critic_diverges(run: _History) -> str | None:
    early, late, explained = run.early("value_loss"), run.late("value_loss"), run.late("explained_variance")
    # A sound critic's loss also grows when the rewards do, but stays below what guessing zero would cost.
    reward = run.setting("reward_scale", 1) * (1 if run.settings.get("normalize_rewards") else run.late("reward"))
    if "value_loss" in run.lines[-1] and math.isnan(run.last("value_loss")) and not math.isnan(run.last("policy_loss")):
        sign = "its loss is no longer a finite number"
    elif late > 10 * early and late > max(1, reward * reward / 2) and not explained > 0.5:
        sign = f"its loss has grown from {early:.3g} to {late:.3g}"
    elif explained < -1 and late > early:
        sign = f"it predicts returns worse than a constant would (explained variance {explained:.2g})"
    else:
        return None
    return f"The critic is diverging: {sign}. Try a lower --critic_lr, or --normalize_rewards."


_RULES = {
    "reward_never_varies": _reward_never_varies,
    "task_is_solved": _task_is_solved,
    "runaway_kl": _runaway_kl,
    "entropy_collapse": _entropy_collapse,
    "replies_do_not_end": _replies_do_not_end,
    "replies_are_cut_off": _replies_are_cut_off,
    "groups_are_tied": _groups_are_tied,
    "policy_barely_moves": _policy_barely_moves,
    "reward_tracks_length": _reward_tracks_length,
    "critic_diverges": _critic_diverges,
}
_OF_THE_RUN = ("runaway_kl", "policy_barely_moves", "critic_diverges")  # the other rules look at each task
# What follows from a finding. Advice on these would point away from their cause.
_SYMPTOMS = {
    "reward_never_varies": ("task_is_solved", "groups_are_tied", "policy_barely_moves", "entropy_collapse"),
    "task_is_solved": ("groups_are_tied", "policy_barely_moves", "entropy_collapse", "reward_tracks_length"),
    "groups_are_tied": ("policy_barely_moves",),
}


def _ends(lines: Sequence[Mapping[str, Any]], count: int) -> list[Mapping[str, Any]]:
    return [*lines[:count], *lines[max(count, len(lines) - count) :]]


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) and math.isfinite(value) else math.nan


def _median(lines: Sequence[Mapping[str, Any]], key: str) -> float:
    values = [value for line in lines if not math.isnan(value := _number(line.get(key)))]
    return statistics.median(values) if len(lines) == WINDOW and len(values) > WINDOW / 2 else math.nan
