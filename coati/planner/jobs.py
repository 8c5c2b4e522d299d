"""Make a memory plan from a trainer's models and config, and find the cheapest flags that fit. No weights are read."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import product
from typing import Any, NamedTuple, NoReturn, cast

import torch

from coati.config import KTOConfig, PPOConfig, RLConfig, SFTConfig, SupervisedConfig, TrainConfig
from coati.config.lengths import Limit
from coati.config.objectives import GroupOptions
from coati.config.placement import ROLES, WorkerGroup, read_placement
from coati.distributed.world import World
from coati.errors import UserError, brief
from coati.migration import rules_of
from coati.models import Critic, Model, RewardModel, Tuning
from coati.models.lengths import row_limit, sample_lengths
from coati.planner.host import host_memory
from coati.planner.images import NO_IMAGES, RowImages
from coati.planner.plan import GIB, Flags, Plan, Rows, TrainingJob, estimate
from coati.planner.shape import PlannedModel

log = logging.getLogger(__name__)

TRAINED_ROLES = ("model", "actor", "critic")
USUAL_TOKENS = 1024  # in a prompt, and in a reply, where neither the flags nor the data tell
Models = Mapping[str, Model]  # by role; the first is the one that the run is for
LORA_RANK = 8
FEWEST_TOKENS = 256  # smaller passes leave a GPU idle, and save little


class Machine(NamedTuple):
    """Sizes are in bytes."""

    world: World
    device_memory: float
    host_memory: float = math.inf
    ranks_per_host: int = 1


def plans_of(
    models: Models, config: TrainConfig, machine: Machine, longest: int = 0, images: RowImages = NO_IMAGES
) -> Iterator[tuple[str, Plan]]:
    """One for each group of devices. `config.precision` must have been chosen.

    The trainer's is first, and chooses the token budget for all. `longest` is the most tokens in a row or prompt of
    the data. Without it, rows are as long as the flags say, or else of the usual length with their `images` on top.
    """
    world, memory = machine.world, machine.device_memory
    flags = Flags(**{setting.name: cast(Any, getattr(config, setting.name, None)) for setting in fields(Flags)})
    tunings = tunings_of(config, models)
    planned = [_planned(role, model, tunings.get(role, Tuning())) for role, model in models.items()]
    if isinstance(config, RLConfig):
        jobs = _placed(config, _reinforcement(planned, config, world, memory, longest, images.tokens))
    else:
        assert isinstance(config, SupervisedConfig)
        jobs = {"trainer": _supervised(planned[0], config, world, memory, longest, images.tokens)}
    for name, job in jobs.items():
        job = replace(job, images=images, models=job.models + _frozen_towers(job.models)) if images.count else job
        ranks = min(job.ranks_per_host if job.ranks_per_host > 1 else machine.ranks_per_host, job.world.size)
        yield name, (plan := fitted(replace(job, host_memory=machine.host_memory, ranks_per_host=ranks), flags))
        flags = replace(flags, micro_batch_tokens=plan.flags.micro_batch_tokens)


def budget_that_fits(
    models: Models, config: TrainConfig, world: World, longest: int = 0, images: RowImages = NO_IMAGES
) -> int | None:
    """The token budget for a run that is about to start. A run that cannot fit is refused."""
    if config.pretrain is None:  # the model is tiny
        return None
    try:
        machine = Machine(world, device_memory(world), host_memory(), world.local_size)
        _, plan = next(plans_of(models, config, machine, longest, images))
        cures = [] if plan.fits else suggestions(plan)
    except Exception as error:  # a run has its own words for a mistake in the flags
        log.debug("There is no memory plan: %s.", brief(error))
        return None
    advice = "".join(f"It fits with {' '.join(changes(plan.flags, cure.flags))}. " for cure in cures[:1])
    for place, least, room in (
        ("device", plan.least, machine.device_memory),
        ("host", plan.on_host.least, machine.host_memory),
    ):
        if least > room:
            need = f"at least {least / GIB:.1f} GiB on each {place}, which has {room / GIB:.1f}"
            raise UserError(f"This run cannot fit: it needs {need}. {advice}See `coati plan`.")
    if not plan.fits:
        need = f"up to {plan.peak / GIB:.1f} GiB on each device, where {plan.job.usable / GIB:.1f} can be used"
        if plan.peak <= plan.job.usable:
            need = f"up to {plan.on_host.total / GIB:.1f} GiB on each host, which has {machine.host_memory / GIB:.1f}"
        log.warning("This run may run out of memory: it needs %s. %sSee `coati plan`.", need, advice)
    return plan.flags.micro_batch_tokens


def tunings_of(config: TrainConfig, models: Models) -> dict[str, Tuning]:
    """How each trained model is tuned, by its role. If the actor's adapter is trained further, the critic gets one."""
    tunings = {role: Tuning.of(config, models[role].lora) for role in models if role in TRAINED_ROLES}
    if "critic" in tunings and rules_of(config).adapts_critic and not tunings["critic"].adapts(models["critic"].source):
        actor = models["actor"].source
        if actor.adapter and tunings["actor"].continues(actor):
            tunings["critic"] = replace(tunings["critic"], lora_rank=getattr(actor.adapter.config, "r", 8))
    return tunings


def check_quantized(config: TrainConfig, models: Models) -> None:
    for role, tuning in tunings_of(config, models).items():
        if config.quantize and not tuning.adapts(models[role].source):
            refuse_quantized_training(config)


def refuse_quantized_training(config: TrainConfig) -> NoReturn:
    other = ", or use --rm_quantize for the reward model alone" * isinstance(config, RLConfig)
    raise UserError(f"--quantize {config.quantize} weights cannot be trained. Add --lora_rank for QLoRA{other}.")


def device_memory(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return host_memory() // world.local_size


def _planned(role: str, model: Model, tuning: Tuning) -> PlannedModel:
    trained = role in TRAINED_ROLES
    if isinstance(model, RewardModel):
        return PlannedModel(role, model.source_for(trained), "scorer", trained, tuning)
    return PlannedModel(role, model.source, "critic" if isinstance(model, Critic) else "actor", trained, tuning)


def _frozen_towers(models: Sequence[PlannedModel]) -> tuple[PlannedModel, ...]:
    """Models whose towers have one shape are taken to share one, as those from the same base do."""
    towers: dict[str, PlannedModel] = {}
    for model in (model for model in models if model.source.reads_images and not model.tuning.train_vision):
        tower = PlannedModel(f"{model.name}'s tower" if towers else "tower", model.source, "tower", trained=False)
        towers.setdefault(model.source.config.vision_config.to_json_string(), tower)
    return tuple(towers.values())


def _planned_length(limit: Limit, usual: int) -> int:
    """A limit that only the model's context sets says nothing of the rows that will come."""
    return limit.tokens if limit.cuts else min(limit.tokens, usual)


def _supervised(
    model: PlannedModel, config: SupervisedConfig, world: World, memory: float, longest: int, image_tokens: int
) -> TrainingJob:
    length = longest or _planned_length(row_limit(config, model.source), 2 * USUAL_TOKENS + image_tokens)
    group = 1 if isinstance(config, SFTConfig | KTOConfig) else 2
    rows = Rows(length, length, group * config.batch_size, config.accumulation_steps, group)
    return TrainingJob((model,), rows, world, memory)


def _reinforcement(
    models: list[PlannedModel], config: RLConfig, world: World, memory: float, longest: int, image_tokens: int
) -> TrainingJob:
    actor = models[0].source
    reference = [PlannedModel("reference", actor, "actor", trained=False)] if config.with_defaults().reference else []
    ordered = [model for model in models if model.trained] + reference + [m for m in models if not m.trained]
    sources = {model.name: model.source for model in models}
    config = max(config.task_configs().values(), key=lambda task: sample_lengths(task, sources).reply)
    lengths = sample_lengths(config, sources)
    samples = config.num_collect_steps * config.experience_batch_size
    siblings = config.group_size if isinstance(config, GroupOptions) else 1
    usual = USUAL_TOKENS + image_tokens
    if config.max_new_tokens or config.max_seq_len:
        prompt = longest or min(_planned_length(lengths.prompt, usual), lengths.total - lengths.reply)
        tokens = lengths.reach(None if config.is_multi_turn and config.max_seq_len else prompt)
    else:
        prompt = longest or _planned_length(lengths.prompt, min(usual, lengths.total // 2))
        tokens = min(lengths.reach(prompt), prompt + USUAL_TOKENS)
    rows = Rows(tokens, tokens - prompt, min(samples, config.train_batch_size), generated=samples, siblings=siblings)
    length = lengths.ptx.tokens if lengths.ptx.cuts else tokens
    ptx = Rows(length, length, config.ptx_batch_size) if config.pretrain_dataset and config.ptx_coef else None
    return TrainingJob(tuple(ordered), rows, world, memory, ptx)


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
                vllm_sleeps=not is_apart,
                ranks_per_host=group.per_node if config.placement else 1,
            )
    return jobs


def fitted(job: TrainingJob, flags: Flags) -> Plan:
    """Where --micro_batch_tokens is left open, the usual budget gives way to the largest smaller one that fits."""
    usual = estimate(job, flags)
    budgets = [] if usual.fits or flags.micro_batch_tokens else _smaller_budgets(usual)
    smaller = (estimate(job, replace(flags, micro_batch_tokens=budget)) for budget in budgets)
    return next((plan for plan in smaller if plan.fits), usual)


def suggestions(plan: Plan) -> list[Plan]:
    """The cheapest plan that fits; and if that one offloads the optimizer, also the cheapest that does not."""
    found: list[Plan] = []
    for other in alternatives(plan):
        if other.fits and not (found and other.flags.offload):
            found.append(other)
            if other.flags.offload == plan.flags.offload:
                break
    return found


def alternatives(plan: Plan) -> Iterator[Plan]:
    """Cheapest first: a flag changes only once no choice of the cheaper ones is left."""
    choices = {name: dict.fromkeys([getattr(plan.flags, name), *values]) for name, values in _choices(plan).items()}
    for values in product(*choices.values()):
        flags = replace(plan.flags, **dict(zip(choices, values, strict=True)))
        if flags.lora_rank or not flags.quantize:
            with suppress(UserError):  # flags that do not go together
                yield estimate(plan.job, flags)


def _choices(plan: Plan) -> dict[str, list[Any]]:
    """Dearest first. The first four change the result, and the others only the speed."""
    flags, job = plan.flags, plan.job
    frozen, several = [model for model in job.models if not model.trained and model.role != "tower"], job.world.size > 1
    return {
        "quantize": _narrower(flags.quantize),
        "lora_rank": [flags.lora_rank or LORA_RANK],
        "rm_quantize": _narrower(flags.rm_quantize) * any(model.role == "scorer" for model in frozen),
        "precision": ["bf16"] * (flags.precision == "fp32"),
        "offload": [True],
        "frozen_models": (["shard"] * several + ["offload"]) * bool(frozen),
        "generation": ["auto"] * (flags.generation == "copy"),
        "strategy": ["fsdp"] if several else ["ddp"] * (flags.strategy not in ("naive", "ddp")),
        "grad_checkpoint": [True],
        "micro_batch_tokens": _smaller_budgets(plan),
    }


def _smaller_budgets(plan: Plan) -> list[int]:
    budget, least = plan.flags.micro_batch_tokens or 0, max(FEWEST_TOKENS, plan.job.rows.group * plan.job.rows.length)
    return [max(least, budget >> halvings) for halvings in range(1, 6) if least < budget]


def _narrower(width: str | None) -> list[str]:
    return ["4bit"] if width else ["8bit", "4bit"]


def changes(before: Flags, after: Flags) -> list[str]:
    """As words of a command line."""
    changed = {name: value for name, value in vars(after).items() if value != getattr(before, name)}
    return [word for name, value in changed.items() for word in (f"--{name}", str(value))[: 1 if value is True else 2]]
