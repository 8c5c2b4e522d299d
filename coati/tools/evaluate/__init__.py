"""`coati eval`: how good a model's replies are, and whether they beat those of another."""

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from coati.assembly.arguments import require_type
from coati.batch import Row
from coati.config.after import EvalConfig
from coati.config.comparing import is_about
from coati.config.paths import check_paths
from coati.distributed.world import World
from coati.errors import UserError
from coati.runs.console import console
from coati.sampling.metrics import report_cut_off
from coati.tools.evaluate.estimates import Estimate, mean_of, share_of, verdict
from coati.tools.evaluate.measures import Measures, measure
from coati.tools.generate.replies import Replies

log = logging.getLogger(__name__)

_SHARES = ("pass@", "eos_rate", "distinct_bigrams")


class _Sampled(NamedTuple):
    rows: list[Row]
    log_prob: float


@dataclass
class _Assessment:
    measures: list[Measures] = field(default_factory=list)  # of each prompt
    sampled: list[list[_Sampled]] = field(default_factory=list)  # likewise, if a KL is to be measured
    unscored: int = 0
    is_bounded: bool = True  # every reward is from 0 to 1


def evaluate(config: EvalConfig) -> dict[str, Any]:
    """What `coati eval --json` prints: each measure's mean over the prompts, and under `intervals` its 95% interval.

    Under torchrun, call it on every rank.
    """
    require_type(config, EvalConfig, "config")
    check_paths(config)
    world = World.join(config.distributed_timeout)
    with console(world), ExitStack() as first, ExitStack() as second:
        model = Replies(config, "pretrain", world, first)
        if config.baseline is None:
            return _summary(config, _assess(config, model))
        baseline = Replies(config, "baseline", world, second)
        with world.sync_errors():
            _check_pairing(model, baseline)
        assessed = _assess(config, model, keeps_tokens=_has_kl(config, model, baseline))
        first.close()
        del model  # one model at a time is in memory
        gc.collect()
        other = _assess(config, baseline)
        estimates = {"kl": mean_of(kls)} if (kls := _kls(assessed.sampled, baseline)) else {}
        pairs = zip(assessed.measures, other.measures, strict=True)
        gaps = [_gap(new["reward"], old["reward"]) for new, old in pairs if "reward" in new and "reward" in old]
        comparison: dict[str, Any] = {"baseline": _summary(config, other)}
        if gaps:
            estimates["reward_difference"] = mean_of(gaps)
            estimates["win_rate"] = share_of([1 if gap > 0 else 0 if gap < 0 else 0.5 for gap in gaps])
            comparison |= {"prompts_that_differ": sum(map(bool, gaps)), "verdict": verdict(gaps)}
        return _summary(config, assessed, estimates) | comparison


def _gap(new: float, old: float) -> float:
    return 0.0 if is_about(new, old) else new - old


def _assess(config: EvalConfig, replies: Replies, keeps_tokens: bool = False) -> _Assessment:
    found = _Assessment()
    for group in (group for batch in replies.batches() for group in batch):
        found.measures.append(measure(group, config.pass_threshold if replies.has_reward else None))
        rewards = [sample.reward for sample in group if math.isfinite(sample.reward)]
        found.unscored += len(group) - len(rewards) if replies.has_reward else 0
        found.is_bounded &= all(0 <= reward <= 1 for reward in rewards)
        if keeps_tokens and (intact := [sample for sample in group if not sample.fault]):
            found.sampled.append([_Sampled(sample.rows, math.fsum(sample.log_probs.tolist())) for sample in intact])
    if rates := [measures["eos_rate"] for measures in found.measures if "eos_rate" in measures]:
        report_cut_off(1 - fmean(rates), replies.task.lengths)
    if found.unscored:
        log.warning("%d replies have no finite reward. They do not pass, and are not in the mean.", found.unscored)
    return found


def _summary(config: EvalConfig, found: _Assessment, more: Mapping[str, Estimate] = {}) -> dict[str, Any]:
    columns = defaultdict(list)
    for measures in found.measures:
        for key, value in measures.items():
            columns[key].append(value)
    estimates = {}
    for key, values in columns.items():
        is_share = key.startswith(_SHARES) or (key == "reward" and found.is_bounded)
        estimates[key] = share_of(values) if is_share else mean_of(values)
    estimates |= more
    counts = {"prompts": len(found.measures), "samples": config.samples, "unscored": found.unscored}
    intervals = {key: estimate.interval and list(estimate.interval) for key, estimate in estimates.items()}
    return counts | {key: estimate.mean for key, estimate in estimates.items()} | {"intervals": intervals}


def _check_pairing(model: Replies, baseline: Replies) -> None:
    kept = [[item.prompt.conversation for item in side.prompts] for side in (model, baseline)]
    if kept[0] != kept[1]:
        raise UserError("--baseline and --pretrain have room for different prompts. Set --max_input_len to cut them.")
    if len(limits := {side.task.lengths.reply for side in (model, baseline)}) > 1:
        problem = f"--baseline and --pretrain would get replies of up to {min(limits)} and {max(limits)} tokens"
        raise UserError(f"{problem}. Give --max_new_tokens.")


def _has_kl(config: EvalConfig, model: Replies, baseline: Replies) -> bool:
    if config.temperature == 0 or config.top_k or config.top_p < 1:
        log.info("There is no KL, because the replies are not drawn from the model's whole distribution.")
    elif model.codec.tokenizer.get_vocab() != baseline.codec.tokenizer.get_vocab():
        log.info("There is no KL, because --baseline has another vocabulary.")
    elif (baseline.assembly.source.context or math.inf) < model.task.longest_trajectory:
        log.info("There is no KL, because --baseline has too short a context.")
    else:
        return True
    return False


def _kls(sampled: Sequence[Sequence[_Sampled]], baseline: Replies) -> list[float]:
    """For each prompt, how much likelier its replies are under the model than under the baseline, in nats a reply."""
    kls = []
    for start in range(0, len(sampled), baseline.batch_size):
        groups = sampled[start : start + baseline.batch_size]
        rows = [row for group in groups for sample in group for row in sample.rows]
        totals = dict(zip(rows, (math.fsum(log_probs.tolist()) for log_probs in baseline.log_probs(rows)), strict=True))
        kls += [
            fmean(sample.log_prob - sum(totals[row] for row in sample.rows) for sample in group) for group in groups
        ]
    return kls
