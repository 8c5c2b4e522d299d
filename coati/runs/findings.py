"""What is going wrong in an RL run, in plain words. Each rule reads only the run's first and latest episodes."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

WINDOW = 5  # episodes. Their median is what counts, so that one odd batch raises nothing.


@dataclass(frozen=True)
class Finding:
    key: str
    message: str


def findings(metrics: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> list[Finding]:
    """What holds at the last of these lines of metrics.jsonl. The cost does not grow with their number."""
    if not metrics or "reward" not in metrics[-1]:
        return []
    history = _History(metrics, settings)
    return [Finding(key, message) for key, rule in _RULES.items() if (message := rule(history))]


@dataclass(frozen=True)
class _History:
    """What is unknown is NaN, with which every comparison is false: a rule without its metrics stays silent."""

    lines: Sequence[Mapping[str, Any]]
    settings: Mapping[str, Any]

    def early(self, key: str) -> float:
        return _median(self.lines[:WINDOW], key)

    def late(self, key: str) -> float:
        return _median(self.lines[-WINDOW:], key)

    def last(self, key: str) -> float:
        return _number(self.lines[-1].get(key))

    def setting(self, name: str, default: float = math.nan) -> float:
        value = _number(self.settings.get(name))
        return default if math.isnan(value) else value


def _runaway_kl(run: _History) -> str | None:
    most, target = run.setting("max_kl", 100), run.setting("kl_target")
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
    if not late < 0.15 * early:  # learning a task well costs about two thirds of the entropy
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
        "Try a higher --missing_eos_penalty, or a higher --max_new_tokens if longer replies are wanted."
    )


def _replies_are_cut_off(run: _History) -> str | None:
    if not (ending := run.late("eos_rate")) < 0.5 or _replies_do_not_end(run):
        return None
    more = ", --max_turns or --max_seq_len" if "turns" in run.lines[-1] else ""
    return (
        f"Most replies are cut off: {1 - ending:.0%} reach their limit, so the reward judges unfinished text. Unless "
        f"that is meant, try a higher --max_new_tokens{more}, or a --missing_eos_penalty."
    )


def _groups_are_tied(run: _History) -> str | None:
    if not (tied := run.late("tied_groups")) > 0.5:
        return None
    return (
        f"Most groups are tied: in {tied:.0%} every reply has the same reward, and such a group teaches nothing. The "
        "prompts are too hard or too easy. Try others, a higher --group_size, or a --reward_fn with partial credit."
    )


def _policy_barely_moves(run: _History) -> str | None:
    episodes = run.setting("num_episodes")
    has_had_time = len(run.lines) >= min(episodes, max(episodes / 2, 2 * WINDOW))
    if not (has_had_time and abs(kl := run.late("kl")) < 0.05) or run.setting("lr") == 0:
        return None
    return (
        f"The policy has barely moved: after {len(run.lines)} episodes it is {max(kl, 0):.3f} nats a reply from where "
        "it started. Try --lr auto or a higher rate, or a lower --kl_coef."
    )


def _reward_tracks_length(run: _History) -> str | None:
    early, late = run.early("response_length"), run.late("response_length")
    growth = late / early if early > 0 else math.nan
    if "reward_length_correlation" in run.lines[-1]:
        correlation = run.late("reward_length_correlation")
        followed = (correlation > 0.7 and growth > 1.25) or (correlation < -0.7 and growth < 0.8)
        tracks = followed or abs(correlation) > 0.9
    else:  # Older runs have only the episodes' means, which often drift together, so the bar is higher.
        correlation = _correlation(run.lines[-4 * WINDOW :], "reward", "response_length")
        tracks = (correlation > 0.95 and growth > 1.5) or (correlation < -0.95 and growth < 0.67)
    if not tracks:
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
    "runaway_kl": _runaway_kl,
    "entropy_collapse": _entropy_collapse,
    "replies_do_not_end": _replies_do_not_end,
    "replies_are_cut_off": _replies_are_cut_off,
    "groups_are_tied": _groups_are_tied,
    "policy_barely_moves": _policy_barely_moves,
    "reward_tracks_length": _reward_tracks_length,
    "critic_diverges": _critic_diverges,
}


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) and math.isfinite(value) else math.nan


def _median(lines: Sequence[Mapping[str, Any]], key: str) -> float:
    values = [value for line in lines if not math.isnan(value := _number(line.get(key)))]
    return statistics.median(values) if len(lines) == WINDOW and len(values) > WINDOW / 2 else math.nan


def _correlation(lines: Sequence[Mapping[str, Any]], first: str, second: str) -> float:
    pairs = [pair for line in lines if not math.isnan(sum(pair := [_number(line.get(k)) for k in (first, second)]))]
    try:
        return statistics.correlation(*zip(*pairs, strict=True)) if len(pairs) >= 2 * WINDOW else math.nan
    except (ValueError, OverflowError):  # one is constant, or huge
        return math.nan
