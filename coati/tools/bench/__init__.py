"""`coati bench`: time the very trainers that `coati ppo`, `grpo`, `dpo` and `sft` run."""

import resource
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from math import isfinite
from statistics import fmean, median
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from coati.config.bench import BenchConfig
from coati.config.placement import read_placement
from coati.distributed.janitor import scratch_folder
from coati.distributed.world import World
from coati.errors import TrainingError
from coati.runs.console import console
from coati.runs.launch import RemoteWorkers, placed
from coati.tools.bench.agent import RESULT_TOKENS
from coati.tools.bench.images import ADDED_TOKENS, tower_flops
from coati.tools.bench.task import Task
from coati.tools.bench.trainers import build_trainer, rl_config
from coati.tools.bench.workload import Workload
from coati.trainer.base import running

STAGES = ("total", "generate", "score", "update")


def bench(config: BenchConfig) -> dict[str, Any]:
    """Counts are over all ranks."""
    workload = Workload.of(config, on_gpu=False)  # only the ranks know their device, and either default is PPO
    if workload.is_supervised:
        return _measure(config, {})
    return placed(rl_config(config, workload), partial(_measure, config))


def typical(seconds: list[float], workload: Workload) -> float:
    """The median, but the mean of steps on different rows."""
    return fmean(seconds) if workload.is_supervised else median(seconds)


def _measure(config: BenchConfig, elsewhere: RemoteWorkers) -> dict[str, Any]:
    world = World.join()
    on_gpu = world.device.type == "cuda"
    workload = Workload.of(config, on_gpu)
    with scratch_folder("coati-bench-") as folder, console(world), ExitStack() as stack:
        with world.sync_errors():
            task = Task.open(config, workload, world.size)
            trainer = build_trainer(config, task, str(folder), elsewhere)
        stack.enter_context(running(trainer, saves=False))
        strategy, start = trainer.assembly.strategy, time.perf_counter()
        strategy.check_compiling(config.compile)
        compiled = (on_gpu if config.compile is None else config.compile) and trainer.assembly.compile()
        trainer.advance()
        warm_up = time.perf_counter() - start
        lines = [trainer.advance().metrics for _ in range(workload.iterations)]
        if trainer.stop or any(line.get("optimizer_steps") == 0 or not isfinite(line["grad_norm"]) for line in lines):
            raise TrainingError("Some updates were not finite and were skipped, so the times mean nothing.")
        if (turns := min(line.get("turns", 1) for line in lines)) < 0.9 * workload.turns:
            raise TrainingError(f"Samples took {turns:.1f} turns, not {workload.turns}, so the times mean nothing.")
    memory = max(world.gather(peak_memory(world.device)))
    stages = [name for name in STAGES if f"time/{name}" in lines[0]]
    seconds = {name: typical([line[f"time/{name}"] for line in lines], workload) for name in stages}
    tokens = [round(line["time/tokens_per_second"] * line["time/total"]) for line in lines]
    answers = [len(answer) + 1 for item in task.items for answer in item.answers]
    reply = fmean(answers or [line["response_length"] for line in lines])
    flops = iteration_flops(task, reply, bool(config.lora_rank)) / seconds["total"]
    peak = sum(world.gather(peak_flops(world.device, strategy.compute.dtype)))
    peak *= _devices(config, workload, world) / world.size
    setting = {**asdict(workload), "shape": str(config.pretrain or workload.shape), "lora_rank": config.lora_rank}
    if config.dataset is not None:
        lengths = [len(item.prompt) for item in task.items]
        setting |= {"min_input_len": min(lengths), "max_input_len": max(lengths), "max_new_tokens": max(answers)}
    setting |= {"strategy": strategy.name, "precision": strategy.precision, "compiled": compiled}
    setting["micro_batch_tokens"] = strategy.compute.micro_batch_tokens
    setting |= {"rollout": config.rollout, "overlap": config.overlap, "placement": config.placement}
    return {
        **setting,
        "ranks": world.size,
        "device": torch.cuda.get_device_name(world.device) if on_gpu else f"CPU ({torch.get_num_threads()} threads)",
        "seconds": seconds,
        "iteration_seconds": [line["time/total"] for line in lines],
        "iteration_tokens": tokens,
        "warm_up_seconds": warm_up,
        "response_length": reply,
        "samples_per_second": workload.experience_batch_size * world.size / seconds["total"],
        "tokens_per_second": fmean(tokens) / seconds["total"],
        "tflops": flops / 1e12,
        "peak_tflops": peak / 1e12,
        "share_of_peak": flops / peak,
        "peak_memory_gib": memory / 2**30,
    }


def table(result: dict[str, Any]) -> str:
    generates = "generate" in result["seconds"]
    head = "{command}, {shape}, {strategy}, " + "{rollout} rollouts, " * generates + "{precision}, {ranks} x {device}\n"
    head += f"{result['experience_batch_size'] // result['group_size']} prompts of "
    head += "an image and " * result["has_images"]
    head += "{min_input_len}-{max_input_len} tokens for each rank, and replies of {response_length:.4g}"
    head += ", {group_size} to each" * (result["group_size"] > 1) + ", in {turns} turns" * (result["turns"] > 1) + "\n"
    rows = {"iteration" if name == "total" else f"  {name}": f"{s:.3f} s" for name, s in result["seconds"].items()}
    rows |= {
        "samples a second": "{samples_per_second:.2f}",
        "reply " * generates + "tokens a second": "{tokens_per_second:.1f}",
        "TFLOP/s": "{tflops:.4g}, {share_of_peak:.0%} of a measured peak of {peak_tflops:.4g}",
        "peak memory": "{peak_memory_gib:.2f} GiB for each rank",
        "warm-up": "{warm_up_seconds:.1f} s" + ", with compiling" * result["compiled"],
    }
    return "\n".join([head, *(f"{name:23}{value}" for name, value in rows.items())]).format(**result)


def _devices(config: BenchConfig, workload: Workload, world: World) -> int:
    """All that the run has. They are taken to be as fast as the actor's."""
    if config.placement:
        groups = read_placement(rl_config(config, workload), has_critic=workload.command == "ppo")
        return sum(group.size for group in groups)
    return world.size + len(config.rollout_gpus) * (world.size // world.local_size)


def iteration_flops(task: Task, reply: float, lora: bool) -> float:
    """The matrix products that an iteration cannot do without. A shared prompt counts once, and recomputing never."""
    workload, model, config = task.workload, task.source.empty_model(), task.source.config.get_text_config()
    results = (workload.turns - 1) * RESULT_TOKENS
    tokens = squares = written = 0.0
    for item in task.items:
        prompt = len(item.prompt) + ADDED_TOKENS * workload.has_images
        replies = [len(answer) + 1.0 for answer in item.answers] or [reply] * workload.group_size
        tokens += prompt + sum(reply + results for reply in replies)
        squares += prompt**2 + sum((prompt + reply + results) ** 2 - prompt**2 for reply in replies)
        written += sum(replies)
    layers = [part for part in model.base_model.modules() if isinstance(part, nn.Linear | Conv1D)]
    body = 2 * sum(layer.weight.numel() for layer in layers) * tokens
    attention = 2 * config.num_hidden_layers * config.hidden_size * squares
    head = 2 * model.get_output_embeddings().weight.numel() * written
    trained = 2 if lora else 3  # forward, and the gradients of inputs and weights
    if workload.is_supervised:
        return ((body + head) * trained + attention * 3) / (workload.iterations + 1)
    if workload.command == "grpo":  # generating, and the update
        encoding = len(task.items) * tower_flops(task.source.config) if workload.has_images else 0
        return (body + head) * (1 + trained) + attention * (1 + 3) + encoding
    # Generating, the reference and the reward model, then the actor's and the critic's update.
    return body * (3 + 2 * trained) + attention * (3 + 2 * 3) + head * (2 + trained)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate that square matrix products reach within a second. They grow for as long as they are quick."""
    best, size, deadline = 0.0, 256, time.perf_counter() + 1
    while not best or time.perf_counter() < deadline:
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        matrix[0, 0].item()  # waits for a GPU
        start = time.perf_counter()
        for _ in range(3):
            product = nn.functional.linear(matrix, matrix)
        product[0, 0].item()
        took = time.perf_counter() - start
        best = max(best, 3 * 2 * size**3 / took)
        size *= 2 if took < 0.05 and size < 8192 else 1
    return best


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, or of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
