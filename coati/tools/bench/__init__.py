"""`coati bench`: time the very trainer that `coati ppo` runs."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from functools import partial
from statistics import fmean, median
from typing import Any

import torch

from coati.config import PPOConfig
from coati.config.bench import BenchConfig
from coati.config.common import EngineConfig
from coati.config.placement import PlacementOptions, read_placement
from coati.data import Codec, Conversation, EncodedPrompt, Prompt, Turn
from coati.data.splits import PromptData
from coati.distributed.world import World
from coati.errors import TrainingError
from coati.models import Actor, RewardModel, Source
from coati.recipes.builders import start_strategy
from coati.rollout import Sampling
from coati.runs.console import console
from coati.runs.launch import RemoteWorkers, placed
from coati.tools.bench.hardware import iteration_flops, peak_flops, peak_memory
from coati.tools.bench.workload import Workload
from coati.trainer import PPOTrainer

STAGES = ("total", "generate", "score", "update")


def bench(config: BenchConfig) -> dict[str, Any]:
    """Seconds are medians, and counts are over all ranks."""
    return placed(_ppo(config, 1, None), partial(_measure, config))


def _measure(config: BenchConfig, elsewhere: RemoteWorkers) -> dict[str, Any]:
    world = World.join()
    workload = Workload.of(config, world.device.type == "cuda")
    with tempfile.TemporaryDirectory() as folder, console(world), ExitStack() as stack:
        ppo = _ppo(config, workload.experience_batch_size, folder)
        with world.sync_errors():
            source, prompts = workload.open(config, world.size)
            trainer = _trainer(ppo, workload, source, prompts, frozenset(config.stop_tokens))
        trainer.workers = elsewhere
        stack.enter_context(trainer.running())
        strategy, start = trainer.assembly.strategy, time.perf_counter()
        strategy.check_compiling(config.compile)
        compiled = config.compile is not False and (config.compile or world.device.type == "cuda")
        compiled = compiled and trainer.assembly.compile()
        trainer.advance()
        warm_up = time.perf_counter() - start
        lines = [trainer.advance().metrics for _ in range(config.iterations)]
        if trainer.stop or not all(line["optimizer_steps"] for line in lines):
            raise TrainingError("Some updates were not finite and were skipped, so the times mean nothing.")
    memory = max(world.gather(peak_memory(world.device)))
    seconds = {name: median(line[f"time/{name}"] for line in lines) for name in STAGES}
    reply = fmean(line["response_length"] for line in lines)
    flops = iteration_flops(source, list(map(len, prompts)), reply, bool(config.lora_rank)) / seconds["total"]
    peak = sum(world.gather(peak_flops(world.device, strategy.compute.dtype)))
    peak *= _devices(ppo, world) / world.size
    setting = {**asdict(workload), "shape": str(config.pretrain or workload.shape), "lora_rank": config.lora_rank}
    setting |= {"strategy": strategy.name, "precision": strategy.precision, "compiled": compiled}
    setting["micro_batch_tokens"] = strategy.compute.micro_batch_tokens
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


class _TimedTrainer(PPOTrainer):
    """Its prompts are tokens already, and only `stops` end a reply."""

    prompts: list[list[int]]
    stops: frozenset[int]

    def encode(self, codec: Codec) -> PromptData:
        def encoded(tokens: list[int]) -> EncodedPrompt:
            text = codec.tokenizer.decode(tokens)
            said = Conversation((Turn("user", text),), "plain")
            return EncodedPrompt(Prompt(said, text, {}), said, tokens)

        return PromptData(list(map(encoded, self.prompts)))

    def load_data(self) -> Sequence[Sequence[Any]]:
        data = super().load_data()
        self.sampling = Sampling(self.config.max_new_tokens, self.stops)
        return data


def _trainer(
    config: PPOConfig, workload: Workload, source: Source, prompts: list[list[int]], stops: frozenset[int]
) -> PPOTrainer:
    lengths: dict[str, Any] = {"max_input_len": workload.max_input_len, "max_new_tokens": workload.max_new_tokens}
    config = replace(config, pretrain=None, compile=False, **lengths)  # compiling is timed, with the warm-up
    actor = Actor(source).standing_for(pretrain=source.label, model_path=None)
    reward = RewardModel(source.as_classifier(new_head=True))
    trainer = _TimedTrainer(start_strategy(config, World.join()), actor, reward=reward, config=config)
    trainer.prompts, trainer.stops = prompts, stops
    return trainer


def _devices(config: PPOConfig, world: World) -> int:
    """All that the run has. They are taken to be as fast as the actor's."""
    if config.placement:
        return sum(group.size for group in read_placement(config, has_critic=True))
    return world.size + len(config.rollout_gpus) * (world.size // world.local_size)


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({torch.get_num_threads()} threads)"
