"""Flags -> a memory plan. It reads no weights, no tokenizers and no data."""

import logging
import math
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

import psutil
import torch

from coati.config import PPOConfig, RewardConfig, RLConfig, SFTConfig, SupervisedConfig, TrainConfig
from coati.config.options import each
from coati.config.placement import ROLES, WorkerGroup, read_placement
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.errors import UserError, brief
from coati.models import Source
from coati.models.families import family_named
from coati.planner.advice import changes, fitted, suggestions
from coati.planner.plan import GIB, Flags, Plan, Rows, TrainingJob
from coati.planner.shape import PlannedModel
from coati.recipes.builders import default_max_len, reads_as_far, reply_lengths, within_context
from coati.recipes.rewards import reward_counts

log = logging.getLogger(__name__)


def plan_of(config: TrainConfig, world: World, memory: float) -> Plan:
    """For the trainer's own devices, of `memory` bytes. `config.precision` must have been chosen."""
    return next(plans_of(config, world, memory))[1]


def plans_of(config: TrainConfig, world: World, memory: float) -> Iterator[tuple[str, Plan]]:
    """One for each group of devices. The trainer's is first, and chooses the token budget for all."""
    flags = Flags(**{setting.name: cast(Any, getattr(config, setting.name, None)) for setting in fields(Flags)})
    if isinstance(config, RLConfig):
        jobs = _placed(config, _reinforcement(config, world, memory))
    else:
        assert isinstance(config, SupervisedConfig)
        jobs = {"trainer": _supervised(config, world, memory)}
    for name, job in jobs.items():
        yield name, (plan := fitted(job, flags))
        flags = replace(flags, micro_batch_tokens=plan.flags.micro_batch_tokens)


def budget_that_fits(config: TrainConfig, world: World) -> int | None:
    """The token budget for a run that is about to start, with a warning if even that does not fit."""
    if config.pretrain is None:  # the model is tiny
        return None
    try:
        plan = plan_of(config, world, device_memory(world))
        if not plan.fits:
            need = f"up to {plan.peak / GIB:.1f} GiB on each device, where {plan.job.usable / GIB:.1f} can be used"
            cure = next(
                (f"It fits with {' '.join(changes(plan.flags, other.flags))}. " for other in suggestions(plan)), ""
            )
            log.warning("This run may run out of memory: it needs %s. %sSee `coati plan`.", need, cure)
    except Exception as error:  # a plan must never stop a run, which has its own words for a mistake in the flags
        log.debug("There is no memory plan: %s.", brief(error))
        return None
    return plan.flags.micro_batch_tokens


def device_memory(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return psutil.virtual_memory().total // world.local_size


def _supervised(config: SupervisedConfig, world: World, memory: float) -> TrainingJob:
    if isinstance(config, RewardConfig):
        goes_on = config.model_path is not None and not Path(config.model_path).is_file()
        source = _open(config, "model_path" if goes_on else "pretrain", config.model).as_classifier(new_head=True)
        model = PlannedModel("model", source, "scorer", trained=True)
    else:
        model = PlannedModel(
            "model", _open(config, "pretrain", config.model).as_language_model(), "actor", trained=True
        )
    length = within_context(config.max_len or default_max_len(model.source), "--max_len", model.source)
    group = 1 if isinstance(config, SFTConfig) else 2
    rows = Rows(length, length, group * config.batch_size, config.accumulation_steps, group)
    return TrainingJob((model,), rows, world, memory)


def _reinforcement(config: RLConfig, world: World, memory: float) -> TrainingJob:
    actor, judges = _open(config, "pretrain", config.model).as_language_model(), _judges(config)
    models = [PlannedModel("actor", actor, "actor", trained=True)]
    if isinstance(config, PPOConfig):
        models.append(PlannedModel("critic", _critic_source(actor, judges), "critic", trained=True))
    models.append(PlannedModel("reference", actor, "actor", trained=False))
    for number, judge in enumerate(judges, 1):
        models.append(PlannedModel(f"reward {number}" if len(judges) > 1 else "reward", judge, "scorer", trained=False))
    (prompt, reply), samples = reply_lengths(config, actor), config.num_collect_steps * config.experience_batch_size
    rows = Rows(prompt + reply, reply, min(samples, config.train_batch_size), generated=samples)
    length = config.max_seq_len or prompt + reply
    ptx = Rows(length, length, config.ptx_batch_size) if config.pretrain_dataset and config.ptx_coef else None
    return TrainingJob(tuple(models), rows, world, memory, ptx)


def _placed(config: RLConfig, whole: TrainingJob) -> dict[str, TrainingJob]:
    groups = [WorkerGroup(models=ROLES, gpus=whole.world.size)]
    if config.placement:
        groups = read_placement(config, isinstance(config, PPOConfig))
    elif config.rollout_gpus:
        groups = [
            WorkerGroup(models=ROLES[:-1], gpus=whole.world.size),
            WorkerGroup(models=ROLES[-1:], gpus=len(config.rollout_gpus)),
        ]
    jobs, ranks = {}, groups[0].size
    for group in groups:
        size, is_apart = group.size, group.generates_only
        models = tuple(model for model in whole.models if model.name.split()[0] in group.models)
        models += (PlannedModel("rollout", whole.models[0].source, "actor", trained=False),) * is_apart
        batch, generated = (math.ceil(rows * ranks / size) for rows in (whole.rows.batch, whole.rows.generated))
        if models and (group.gpus or group is groups[0]):
            jobs[group.name] = replace(
                whole,
                models=models,
                rows=replace(whole.rows, batch=batch, generated=generated),
                world=replace(whole.world, size=size),
                generates="rollout" in group.models,
                vllm_share=config.vllm_share(is_apart) if config.rollout == "vllm" else None,
                tensor_parallel=config.tensor_parallel,
            )
    return jobs


def _judges(config: RLConfig) -> list[Source]:
    def under_a_new_head() -> Source:
        return _open(config, "rm_pretrain", config.rm_model or config.model).as_classifier(new_head=True)

    paths = each(config.rm_path)
    if any(Path(path).is_file() for path in paths) and config.rm_pretrain is None:
        raise UserError("--rm_path is a state-dict file. Name the model that it belongs to with --rm_pretrain.")
    if not paths:
        return [under_a_new_head() for _ in range(reward_counts(config)[0])]
    return [under_a_new_head() if Path(p).is_file() else _read(config, p, "--rm_path").as_classifier() for p in paths]


def _critic_source(actor: Source, judges: list[Source]) -> Source:
    """Training compares the tokenizers, for which the sizes of the vocabularies stand in here."""
    if not judges or judges[0].is_encoder:
        return actor
    ours, theirs = (source.config.get_text_config().vocab_size for source in (actor, judges[0]))
    is_alike = abs(ours - theirs) <= ours // 100  # models pad their embeddings differently
    return judges[0] if is_alike and reads_as_far(judges[0], actor) else actor


def _open(config: TrainConfig, name: str, family: str | None) -> Source:
    """The model that this setting names, else a tiny one, as those of the embedded default are."""
    if (location := getattr(config, name)) is None:
        return Source.random(family_named(family or "llama", "--model"), built_in_tokenizer(), 0)
    return _read(config, location, f"--{name}")


def _read(config: TrainConfig, location: str | Path, flag: str) -> Source:
    return Source.open(location, flag, 0, config.trust_remote_code, tokenizer=built_in_tokenizer())
