"""`coati plan`: a memory plan as tables, or as JSON."""

import json
import math
from dataclasses import asdict, replace
from typing import Any

import torch

from coati.assembly.rewards import check_rewards, models_in, reward_models, rewards_by_task
from coati.config import PPOConfig, RLConfig, TrainConfig
from coati.config.plugins import import_file
from coati.config.trials import PlanOptions
from coati.distributed.world import World
from coati.errors import UserError
from coati.models import Model
from coati.models.model import default_critic
from coati.planner.host import host_memory
from coati.planner.images import NO_IMAGES, RowImages
from coati.planner.jobs import Machine, alternatives, changes, check_quantized, device_memory, plans_of, suggestions
from coati.planner.plan import GIB, Plan
from coati.recipes.builders import open_source
from coati.recipes.training import models_and_rewards
from coati.runs.console import console

MODEL_COLUMNS = ("weights", "gradients", "optimizer", "host")


def describe(config: TrainConfig) -> str:
    assert isinstance(config, PlanOptions)
    world = World(size=config.gpus or torch.cuda.device_count() or 1, device=torch.device("cuda", 0))
    at_hand = config.gpu_memory is None and torch.cuda.is_available()
    memory = device_memory(world) if at_hand else (config.gpu_memory or math.inf) * GIB
    host = host_memory() if at_hand and config.host_memory is None else (config.host_memory or math.inf) * GIB
    with console(World()):
        if config.plugin is not None:
            import_file(config.plugin, f"--plugin {config.plugin}")
        on_gpu = replace(config, precision=config.precision.replace("auto", "bf16"))
        rows = "prompt_dataset" if isinstance(config, RLConfig) else "dataset"
        if config.pretrain is not None and getattr(config, rows) is None:  # or it would get the built-in task's limits
            on_gpu = replace(on_gpu, **{rows: iter(())})  # type: ignore[arg-type]
        machine = Machine(world, memory, host, config.gpus_per_host)
        plans = dict(plans_of(models_of(config), on_gpu, machine, images=images_of(config)))
        groups = {name: _facts(plan) for name, plan in plans.items()}
    if len(groups) == 1:
        [facts] = groups.values()
        return json.dumps(facts, indent=2) if config.json else text_of(facts)
    if config.json:
        fits = all(plan.fits for plan in plans.values()) if math.isfinite(memory) else None
        return json.dumps({"groups": groups, "fits": fits}, indent=2)
    return "\n\n".join(f"{name}: {text_of(facts)}" for name, facts in groups.items())


def models_of(config: TrainConfig) -> dict[str, Model]:
    """Those that the command would train and hold, from their configs alone."""
    models = models_and_rewards(config, configs_only=True)
    if isinstance(config, RLConfig):
        by_task = rewards_by_task(config, rewards := models.pop("reward"))
        check_rewards(config, by_task, required="teacher" not in models)
        models |= models_in(by_task)
    if isinstance(config, PPOConfig):
        # Training compares the tokenizers. Here the embeddings stand in, which models pad differently.
        compared = [models["actor"], *reward_models(rewards).values()]
        ours, *theirs = (model.config.get_text_config().vocab_size for model in compared)
        is_alike = bool(theirs) and abs(ours - theirs[0]) <= ours // 100
        models["critic"] = default_critic(models["actor"], rewards, is_alike)
    check_quantized(config, models)
    return models


def images_of(config: TrainConfig) -> RowImages:
    """Those of one row. Counting them takes the model's processor and tokenizer."""
    assert isinstance(config, PlanOptions)
    count = int(config.train_vision or bool(config.max_image_pixels)) if config.images is None else config.images
    if not count:
        return NO_IMAGES
    if config.pretrain is None:
        raise UserError("Images need a multimodal model. Name one with --pretrain.")
    processor = open_source(config, config.pretrain, "--pretrain").processor
    return RowImages.of(processor, [(config.image_side, config.image_side)] * count)


def _facts(plan: Plan) -> dict[str, Any]:
    job, is_known = plan.job, math.isfinite(plan.job.memory)
    found = [] if plan.fits else suggestions(plan)
    return {
        "gpus": job.world.size,
        "gpu_memory": round(job.memory) if is_known else None,
        "usable": max(0, round(job.usable)) if is_known else None,
        "row_tokens": job.rows.length,
        "images": asdict(job.images) if job.models[0].source.reads_images else None,
        "flags": asdict(plan.flags),
        "models": {
            name: {"parameters": plan.shapes[name].parameters}
            | {column: round(getattr(model, column)) for column in MODEL_COLUMNS}
            for name, model in plan.models.items()
        },
        "stages": {
            name: {column: round(size) for column, size in (vars(stage) | {"total": stage.total}).items()}
            for name, stage in plan.stages.items()
        },
        "peak": round(plan.peak),
        "host": {name: round(size) for name, size in (vars(plan.on_host) | {"total": plan.on_host.total}).items()},
        "gpus_per_host": job.ranks_per_host,
        "host_memory": round(job.host_memory) if math.isfinite(job.host_memory) else None,
        "fits": plan.fits if is_known else None,
        "cures": [_change(plan, other) for other in found],
        "smallest": None if plan.fits or found else _change(plan, min(alternatives(plan), key=lambda p: p.peak)),
    }


def _change(plan: Plan, other: Plan) -> dict[str, Any]:
    return {"flags": changes(plan.flags, other.flags), "peak": round(other.peak), "host": round(other.host)}


def text_of(facts: dict[str, Any]) -> str:
    flags, models = facts["flags"], facts["models"]
    how = f"{flags['strategy']}, {flags['precision']}, rows of {facts['row_tokens']} tokens"
    lines = [f"GiB on each GPU ({facts['gpus']} x {how}, passes of up to {flags['micro_batch_tokens']})", ""]
    labelled = {f"{name} ({_count(row['parameters'])})": row for name, row in models.items()}
    lines += _table("model", labelled, MODEL_COLUMNS)
    lines += _table("stage", facts["stages"], tuple(next(iter(facts["stages"].values()))))
    lines += _table("host", {f"with {facts['gpus_per_host']} GPUs": facts["host"]}, tuple(facts["host"]))
    return "\n".join(lines + _about_images(facts["images"]) + _verdict(facts))


def _about_images(images: dict[str, int] | None) -> list[str]:
    if images is None:
        return []
    if not images["count"]:
        return ["This plan is for text alone. If your rows have images, give --images and their number in a row."]
    return ["A row's images take {tokens} of its tokens, and are {patches} patches in the tower.".format(**images)]


def _table(title: str, rows: dict[str, dict[str, int]], columns: tuple[str, ...]) -> list[str]:
    cells = {name: [f"{row[key] / GIB:.2f}" if row[key] else "-" for key in columns] for name, row in rows.items()}
    lines = {title: list(columns), **cells}
    return [f"{name:20}" + "".join(f"{cell:>12}" for cell in line) for name, line in lines.items()] + [""]


def _verdict(facts: dict[str, Any]) -> list[str]:
    peak = f"The peak is {_gib(facts['peak'])}"
    if facts["fits"] is None:
        return [f"{peak}. There is no GPU here: give --gpu_memory to learn whether it fits."]
    room = f"{peak}, and {_gib(facts['usable'])} of {_gib(facts['gpu_memory'])} can be used."
    if facts["host_memory"]:
        room += f" A host needs {_gib(facts['host']['total'])} of its {_gib(facts['host_memory'])}."
    if facts["fits"]:
        return [f"It fits. {room}"]
    if smallest := facts["smallest"]:
        advice = ["No flags make it fit: it takes more or larger GPUs, shorter rows or a smaller model."]
        advice += ["These come closest:", _advice(smallest)] if smallest["flags"] else []
    else:
        advice = ["It fits with:", *map(_advice, facts["cures"])]
    return [f"It does not fit. {room}", *advice]


def _advice(change: dict[str, Any]) -> str:
    host = f", and {_gib(change['host'])} of host memory for each GPU" if change["host"] else ""
    return f"  {' '.join(change['flags'])}\n      a peak of {_gib(change['peak'])}{host}"


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
