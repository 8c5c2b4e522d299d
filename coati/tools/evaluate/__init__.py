"""`coati eval`: how good a model's replies are, and whether they beat those of another."""

import gc
import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

from coati.assembly.arguments import require_type
from coati.batch import Row
from coati.config.after import EvalConfig
from coati.config.comparing import is_about
from coati.config.paths import check_paths
from coati.distributed.world import World
from coati.errors import UserError
from coati.rewards.base import terms_of
from coati.rewards.judge import JudgeReward, log_usage
from coati.runs.console import console
from coati.sampling.metrics import report_cut_off
from coati.seeding import derive
from coati.tools.evaluate.estimates import Estimate, mean_of, share_of, verdict
from coati.tools.evaluate.measures import Measures, measure
from coati.tools.generate import UnscoredRow, open_output, unscored_rows, write_rows
from coati.tools.generate.replies import Replies
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

Groups = Sequence[Sequence[Trajectory]]  # each prompt's samples

_SHARES = ("pass@", "eos_rate", "distinct_bigrams")


class _Sampled(NamedTuple):
    rows: list[Row]
    log_prob: float


@dataclass
class _Prompt:
    """What a model made of one prompt."""

    task: str
    measures: Measures
    unscored: int  # replies without a finite reward
    is_bounded: bool  # every reward is from 0 to 1
    sampled: list[_Sampled]  # kept only if a KL is to be measured
    kl: float | None = None


def evaluate(config: EvalConfig) -> dict[str, Any]:
    """What `coati eval --json` prints: each measure's mean over the prompts, and under `intervals` its 95% interval.

    Under torchrun, call it on every rank.
    """
    require_type(config, EvalConfig, "config")
    check_paths(config)
    world = World.join(config.distributed_timeout)
    with console(world), ExitStack() as resources, ExitStack() as of_model:
        model = Replies(config, "pretrain", world, of_model)
        output, new, old = open_output(config, model, resources), list[_Prompt](), list[_Prompt]()

        def rows_of(groups: Groups, replies: Replies) -> list[UnscoredRow]:
            return [] if config.output is None else unscored_rows(groups, replies, Counter())

        if config.baseline is None:
            for groups in model.batches():
                write_rows(rows_of(groups, model), output, world)
                new += _assess(config, groups, model)
            _report_losses(new, model)
            return _by_task(config, new) | _judges_usage(model)

        baseline = Replies(config, "baseline", world, resources)
        with world.sync_errors():
            _check_pairing(model, baseline)
        has_kl = _has_kl(config, model, baseline)
        model.setup.context.defers_judges = baseline.setup.context.defers_judges = True
        waiting = deque[tuple[Groups, list[UnscoredRow]]]()
        for groups in model.batches():
            waiting.append((groups, rows_of(groups, model)))
        of_model.close()
        del model  # one model at a time is in memory
        gc.collect()
        for number, theirs in enumerate(baseline.batches()):
            ours, rows = waiting.popleft()
            _judge_together(ours, theirs, baseline, derive(config.seed, "comparison", number))
            write_rows(rows, output, world)
            new += _assess(config, ours, baseline, keeps_tokens=has_kl)
            old += _assess(config, theirs, baseline)
        for prompts in (new, old):
            _report_losses(prompts, baseline)
        _measure_kls([prompt for prompt in new if prompt.sampled], baseline)
        return _by_task(config, new, old) | _judges_usage(baseline)


def _judge_together(ours: Groups, theirs: Groups, replies: Replies, seed: int) -> None:
    """Add the judges' scores. One call holds both models' replies, as scores of separate calls cannot be compared."""
    for name, task in replies.tasks.items():
        pairs = ([*one, *other] for one, other in zip(ours, theirs, strict=True))
        groups = [[sample for sample in pair if sample.task == name and not sample.fault] for pair in pairs]
        for part, judge, weight in terms_of(task.reward):
            if not isinstance(judge, JudgeReward):
                continue
            for sample, score in zip(chain(*groups), chain(*judge.score_groups(groups, seed)), strict=True):
                sample.reward += weight * score if weight else 0.0
                sample.reward_parts |= {part: score} if part else {}


def _judges_usage(replies: Replies) -> dict[str, int]:
    log_usage(replies.setup.context.counts)
    return dict(replies.setup.context.counts)


def _assess(config: EvalConfig, groups: Groups, replies: Replies, keeps_tokens: bool = False) -> Iterator[_Prompt]:
    for group in groups:
        has_reward = replies.has_reward(group)
        rewards = [sample.reward for sample in group if math.isfinite(sample.reward)]
        kept = [sample for sample in group if keeps_tokens and not sample.fault]
        yield _Prompt(
            group[0].task,
            measure(group, config.pass_threshold if has_reward else None),
            unscored=len(group) - len(rewards) if has_reward else 0,
            is_bounded=all(0 <= reward <= 1 for reward in rewards),
            sampled=[_Sampled(sample.rows, math.fsum(sample.log_probs.tolist())) for sample in kept],
        )


def _report_losses(prompts: Sequence[_Prompt], replies: Replies) -> None:
    """Say how many replies were cut off, and how many have no reward."""
    if rates := [prompt.measures["eos_rate"] for prompt in prompts if "eos_rate" in prompt.measures]:
        report_cut_off(1 - fmean(rates), replies.lengths)
    if unscored := sum(prompt.unscored for prompt in prompts):
        log.warning("%d replies have no finite reward. They do not pass, and are not in the mean.", unscored)


def _by_task(config: EvalConfig, new: Sequence[_Prompt], old: Sequence[_Prompt] = ()) -> dict[str, Any]:
    """The result over all prompts. That of each named task is under `tasks`, and its means are also `task/NAME/...`."""
    result = _compared(config, new, old)
    for task in config.tasks:
        of_task = _compared(config, *([prompt for prompt in side if prompt.task == task.name] for side in (new, old)))
        result.setdefault("tasks", {})[task.name] = of_task
        result[f"task/{task.name}/samples"] = of_task["prompts"] * config.samples
        result |= {f"task/{task.name}/{key}": of_task[key] for key in of_task["intervals"]}
    return result


def _compared(config: EvalConfig, new: Sequence[_Prompt], old: Sequence[_Prompt]) -> dict[str, Any]:
    """The model's measures, and if there is a baseline also that one's, with the differences prompt by prompt."""
    if not old:
        return _summary(config, new)
    kls = [prompt.kl for prompt in new if prompt.kl is not None]
    estimates = {"kl": mean_of(kls)} if kls else {}
    comparison: dict[str, Any] = {"baseline": _summary(config, old)}
    pairs = [(ours.measures, theirs.measures) for ours, theirs in zip(new, old, strict=True)]
    if gaps := [_gap(ours["reward"], theirs["reward"]) for ours, theirs in pairs if "reward" in ours.keys() & theirs]:
        estimates["reward_difference"] = mean_of(gaps)
        estimates["win_rate"] = share_of([1 if gap > 0 else 0 if gap < 0 else 0.5 for gap in gaps])
        comparison |= {"prompts_that_differ": sum(map(bool, gaps)), "verdict": verdict(gaps)}
    return _summary(config, new, estimates) | comparison


def _gap(new: float, old: float) -> float:
    return 0.0 if is_about(new, old) else new - old


def _summary(config: EvalConfig, prompts: Sequence[_Prompt], more: Mapping[str, Estimate] = {}) -> dict[str, Any]:
    columns = defaultdict(list)
    for prompt in prompts:
        for key, value in prompt.measures.items():
            columns[key].append(value)
    estimates = {}
    for key, values in columns.items():
        is_share = key.startswith(_SHARES) or (key == "reward" and all(prompt.is_bounded for prompt in prompts))
        estimates[key] = share_of(values) if is_share else mean_of(values)
    estimates |= more
    unscored = sum(prompt.unscored for prompt in prompts)
    counts = {"prompts": len(prompts), "samples": config.samples, "unscored": unscored}
    intervals = {key: estimate.interval and list(estimate.interval) for key, estimate in estimates.items()}
    return counts | {key: estimate.mean for key, estimate in estimates.items()} | {"intervals": intervals}


def _check_pairing(model: Replies, baseline: Replies) -> None:
    kept = [[item.prompt.conversation for _, item in side.task_prompts()] for side in (model, baseline)]
    if kept[0] != kept[1]:
        raise UserError("--baseline and --pretrain have room for different prompts. Set --max_input_len to cut them.")
    if len(limits := {side.lengths.reply for side in (model, baseline)}) > 1:
        problem = f"--baseline and --pretrain would get replies of up to {min(limits)} and {max(limits)} tokens"
        raise UserError(f"{problem}. Give --max_new_tokens.")


def _has_kl(config: EvalConfig, model: Replies, baseline: Replies) -> bool:
    if config.temperature == 0 or config.top_k or config.top_p < 1:
        log.info("There is no KL, because the replies are not drawn from the model's whole distribution.")
    elif model.codec.tokenizer.get_vocab() != baseline.codec.tokenizer.get_vocab():
        log.info("There is no KL, because --baseline has another vocabulary.")
    elif (baseline.assembly.source.context or math.inf) < model.setup.longest_trajectory:
        log.info("There is no KL, because --baseline has too short a context.")
    elif not _see_alike(model, baseline):
        log.info("There is no KL, because --baseline has other tokens for images.")
    else:
        return True
    return False


def _see_alike(model: Replies, baseline: Replies) -> bool:
    """Whether the baseline can read the model's tokens for images. Tools may bring an image at any time."""
    ours, theirs = model.codec.placeholders, baseline.codec.placeholders
    may_have_images = any(
        task.player or getattr(prompts, "has_images", False) for task, prompts in model.prompts.items()
    )
    if not (ours.reads_images and may_have_images):
        return True
    return theirs.reads_images and ours.processor.identity == theirs.processor.identity


def _measure_kls(prompts: Sequence[_Prompt], baseline: Replies) -> None:
    """Set each prompt's `kl`: how much likelier its replies are under the model than the baseline, in nats a reply."""
    for start in range(0, len(prompts), baseline.batch_size):
        batch = prompts[start : start + baseline.batch_size]
        rows = [row for prompt in batch for sample in prompt.sampled for row in sample.rows]
        totals = dict(zip(rows, (math.fsum(log_probs.tolist()) for log_probs in baseline.log_probs(rows)), strict=True))
        for prompt in batch:
            prompt.kl = fmean(sample.log_prob - sum(totals[row] for row in sample.rows) for sample in prompt.sampled)
