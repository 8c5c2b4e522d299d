"""`coati bench`: time the very trainer that `coati ppo` runs."""

import tempfile
import time
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from coati.config import PPOConfig
from coati.config.bench import BenchConfig
from coati.config.common import EngineConfig
from coati.config.placement import PlacementOptions, read_placement
from coati.data import Conversation, EncodedPrompt, Prompt, Turn
from coati.distributed.world import World
from coati.errors import TrainingError
from coati.models import Source
from coati.recipes.builders import codec_of, model_reward
from coati.recipes.policy import Task
from coati.recipes.ppo import assemble
from coati.recipes.run import Run, running
from coati.rollout import Sampling
from coati.rollout.placement import check_rollout
from coati.runs.launch import RemoteWorkers, placed
from coati.tools.bench.hardware import iteration_flops, peak_flops, peak_memory
from coati.tools.bench.workload import Workload
from coati.trainer import PromptData

STAGES = ("total", "generate", "score", "update")


def bench(config: BenchConfig) -> dict[str, Any]:
    """Seconds are medians, and counts are over all ranks."""
    return placed(_ppo(config, 1, None), partial(_measure, config))


def _measure(config: BenchConfig, elsewhere: RemoteWorkers) -> dict[str, Any]:
    world = World.join()
    workload = Workload.of(config, world.device.type == "cuda")
    with (
        tempfile.TemporaryDirectory() as folder,
        running(ppo := _planned(config, workload, Path(folder)), "ppo", (), elsewhere) as run,
    ):
        run.chosen["max_input_len"] = workload.max_input_len
        with world.sync_errors():
            check_rollout(ppo, run.world, run.elsewhere)
            source, prompts = workload.open(config, world.size)
        trainer, _ = assemble(run, ppo, _task(run, source, prompts, workload, config))
        start = time.perf_counter()
        compiled = run.chosen["compile"] is not False and run.compile()
        trainer.advance()
        warm_up = time.perf_counter() - start
        lines = [trainer.advance().metrics for _ in range(config.iterations)]
        if trainer.stop or not all(line["optimizer_steps"] for line in lines):
            raise TrainingError("Some updates were not finite and were skipped, so the times mean nothing.")
    memory = max(world.gather(peak_memory(world.device)))
    seconds = {name: median(line[f"time/{name}"] for line in lines) for name in STAGES}
    reply = fmean(line["response_length"] for line in lines)
    flops = iteration_flops(source, list(map(len, prompts)), reply, bool(config.lora_rank)) / seconds["total"]
    peak = sum(world.gather(peak_flops(world.device, run.strategy.compute.dtype)))
    peak *= _devices(ppo, world) / world.size
    setting = {**asdict(workload), "shape": str(config.pretrain or workload.shape), "lora_rank": config.lora_rank}
    setting |= {"strategy": run.strategy.name, "precision": run.strategy.precision, "compiled": compiled}
    setting["micro_batch_tokens"] = run.strategy.compute.micro_batch_tokens
    setting |= {"rollout": config.rollout, "overlap": config.overlap, "placement": config.placement}
    return {
        **setting,
        "ranks": world.size,
        "device": _name_of(world.device),
        "seconds": seconds,
        "iteration_seconds": [line["time/total"] for line in lines],
        "warm_up_seconds": warm_up,
        "response_length": reply,
        "samples_per_second": len(prompts) / seconds["total"],
        "tokens_per_second": len(prompts) * reply / seconds["total"],
        "tflops": flops / 1e12,
        "peak_tflops": peak / 1e12,
        "share_of_peak": flops / peak,
        "peak_memory_gib": memory / 2**30,
    }


def table(result: dict[str, Any]) -> str:
    head = (
        "{shape}, {strategy}, {rollout} rollouts, {precision}, {ranks} x {device}\n"
        "{experience_batch_size} prompts of {min_input_len}-{max_input_len} tokens for each rank, "
        "and replies of {response_length:.4g}\n"
    )
    rows = {"iteration" if name == "total" else f"  {name}": f"{s:.3f} s" for name, s in result["seconds"].items()}
    rows |= {
        "samples a second": "{samples_per_second:.2f}",
        "reply tokens a second": "{tokens_per_second:.1f}",
        "TFLOP/s": "{tflops:.4g}, {share_of_peak:.0%} of a measured peak of {peak_tflops:.4g}",
        "peak memory": "{peak_memory_gib:.2f} GiB for each rank",
        "warm-up": "{warm_up_seconds:.1f} s" + ", with compiling" * result["compiled"],
    }
    return "\n".join([head, *(f"{name:23}{value}" for name, value in rows.items())]).format(**result)


def _ppo(config: BenchConfig, samples: int, folder: str | None) -> PPOConfig:
    """One pass over the samples. Nothing is ever written to the folder."""
    return PPOConfig(
        **{
            setting.name: getattr(config, setting.name)
            for setting in (*fields(EngineConfig), *fields(PlacementOptions))
        },
        experience_batch_size=samples,
        train_batch_size=config.train_batch_size or samples,
        num_update_steps=1,
        num_episodes=config.iterations + 2,  # so that with --overlap, the last one that is timed generates too
        save_path=folder,
    )


def _planned(config: BenchConfig, workload: Workload, folder: Path) -> PPOConfig:
    """With the models and lengths by which a run chooses its token budget."""
    if (model := config.pretrain) is None:
        workload.model_config.save_pretrained(model := folder / "model")
    ppo = _ppo(config, workload.experience_batch_size, str(folder / "run"))
    lengths: dict[str, Any] = {"max_input_len": workload.max_input_len, "max_new_tokens": workload.max_new_tokens}
    return replace(ppo, pretrain=model, rm_pretrain=model, **lengths)


def _task(run: Run, source: Source, prompts: list[list[int]], workload: Workload, config: BenchConfig) -> Task:
    def encoded(tokens: list[int]) -> EncodedPrompt:
        text = source.tokenizer.decode(tokens)
        said = Conversation((Turn("user", text),), "plain")
        return EncodedPrompt(Prompt(said, text, {}), said, tokens)

    judge, sampling = (
        source.as_classifier(new_head=True),
        Sampling(workload.max_new_tokens, frozenset(config.stop_tokens)),
    )
    reward = model_reward(run.strategy_for("reward"), judge, None, None)
    return Task(source, codec_of(source), PromptData(list(map(encoded, prompts))), sampling, reward, judge)


def _devices(config: PPOConfig, world: World) -> int:
    """All that the run has. They are taken to be as fast as the actor's."""
    if config.placement:
        return sum(group.size for group in read_placement(config, has_critic=True))
    return world.size + len(config.rollout_gpus) * (world.size // world.local_size)


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({torch.get_num_threads()} threads)"
