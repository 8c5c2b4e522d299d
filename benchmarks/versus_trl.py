"""Seconds for one PPO iteration in coati and in TRL 1.12.0, side by side. Run it with `make bench`.

An iteration generates, scores (reference, reward model, critic) and makes one optimizer step for actor and critic.
Each side has a process of its own, so that its peak memory is its own.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from statistics import median
from typing import Any, NamedTuple

import torch
from emulated_bf16 import emulate_bf16

from coati.config.bench import BenchConfig
from coati.distributed.world import World
from coati.strategies.precision import has_instructions
from coati.tools.bench import bench
from coati.tools.bench.hardware import peak_memory
from coati.tools.bench.workload import Workload


class Contest(NamedTuple):
    config: BenchConfig
    trl_micro_batch: int
    trl_has_masters: bool = True  # coati always keeps fp32 masters


SMALL = BenchConfig(workload="cpu-small", precision="fp32")
FULL_STOP = 13
CONTESTS = {
    "cpu-small": Contest(SMALL, 8),
    "cpu-small-bf16": Contest(replace(SMALL, precision="bf16"), 8, trl_has_masters=False),
    "cpu-uneven": Contest(replace(SMALL, pretrain="distilbert/distilgpt2", stop_tokens=(FULL_STOP,)), 8),
    "gpu-gpt2": Contest(BenchConfig(workload="gpu-gpt2", precision="bf16"), 128),
    "gpu-1b": Contest(BenchConfig(workload="gpu-1b", precision="bf16"), 8, trl_has_masters=False),
}


def time_coati(contest: Contest) -> dict[str, Any]:
    return bench(contest.config)


def require_updates_in(dtype: torch.dtype, head: torch.nn.Module, inputs: object, logits: torch.Tensor) -> None:
    if logits.requires_grad and logits.dtype != dtype:
        raise RuntimeError(f"TRL updates in {logits.dtype} and coati in {dtype}, so their times do not compare.")


def time_trl(contest: Contest) -> dict[str, Any]:
    os.environ |= {"TRL_EXPERIMENTAL_SILENCE": "1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length
    config, device, ticks = contest.config, World.alone().device, []
    workload = Workload.of(config, device.type == "cuda")
    source, prompts = workload.open(config, ranks=1)

    class Clock(TrainerCallback):
        def on_train_begin(self, *arguments: object, **options: object) -> None:
            torch.zeros((), device=device).item()  # waits for a GPU
            ticks.append(time.perf_counter())

        on_step_end = on_train_begin

    half = torch.bfloat16 if config.precision == "bf16" else torch.float32
    trained, judge = torch.float32 if contest.trl_has_masters else half, source.as_classifier(new_head=True)
    if trained != half:
        os.environ["ACCELERATE_MIXED_PRECISION"] = config.precision  # PPOTrainer does not hand `bf16=True` on
    models = [each.load().to(dtype) for each in (source, judge) for dtype in (trained, half)]
    policy, reference, critic, reward = models
    policy.generation_config.eos_token_id = None
    policy.get_output_embeddings().register_forward_hook(partial(require_updates_in, half))
    with tempfile.TemporaryDirectory() as folder:
        settings = PPOConfig(
            output_dir=folder,
            total_episodes=len(prompts) * (config.iterations + 1),
            per_device_train_batch_size=contest.trl_micro_batch,
            gradient_accumulation_steps=len(prompts) // contest.trl_micro_batch,
            local_rollout_forward_batch_size=len(prompts),
            response_length=workload.max_new_tokens,
            stop_token_id=next(iter(config.stop_tokens), None),
            num_ppo_epochs=1,
            temperature=1.0,
            use_cpu=device.type == "cpu",
            bf16=config.precision == "bf16",
            gradient_checkpointing=False,
            num_sample_generations=0,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = Dataset.from_dict({"input_ids": prompts})
        trainer = PPOTrainer(settings, source.tokenizer, policy, reference, reward, data, critic, eval_dataset=data)
        trainer.add_callback(Clock())
        trainer.log = lambda *arguments, **options: None
        trainer.train()
    warm_up, *seconds = (end - start for start, end in pairwise(ticks))
    return {"warm_up_seconds": warm_up, "iteration_seconds": seconds, "peak_memory_gib": peak_memory(device) / 2**30}


def compare(name: str, contest: Contest, emulated: bool) -> None:
    results = {}
    for side, measure in (("coati", time_coati), ("TRL", time_trl)):
        with ProcessPoolExecutor(1, get_context("spawn"), emulate_bf16 if emulated else None) as process:
            results[side] = process.submit(measure, contest).result()
    print(f"\n{name}, on {results['coati']['device']}; replies of {results['coati']['response_length']:.1f} tokens")
    if emulated:
        print("  This CPU has no bf16 instructions, so BOTH sides multiply their bf16 matrices with those for fp32.")
    for side, result in results.items():
        times = result["iteration_seconds"]
        rest = f"warm-up {result['warm_up_seconds']:.1f} s, peak {result['peak_memory_gib']:.1f} GiB"
        print(f"  {side:6} median {median(times):6.2f} s of {[round(each, 2) for each in times]}, {rest}")
    ours, theirs = (median(result["iteration_seconds"]) for result in results.values())
    stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in results["coati"]["seconds"].items())
    print(f"  coati is {theirs / ours:.2f} times as fast ({stages}; {results['coati']['share_of_peak']:.0%} of peak)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"{', '.join(CONTESTS)} (default: all that suit this machine)")
    parser.add_argument("--iterations", type=int, default=3, help="after one that warms up")
    parser.add_argument("--trl_micro_batch", type=int)
    flags, device = parser.parse_args(), World.alone().device
    kind = "gpu" if device.type == "cuda" else "cpu"
    here = [name for name in CONTESTS if name.startswith(kind)]
    if unknown := set(flags.names) - set(here):
        parser.error(f"{min(unknown)} is not one of {', '.join(here)}; CUDA_VISIBLE_DEVICES= hides a GPU")
    for name in flags.names or here:
        config, micro_batch, has_masters = CONTESTS[name]
        config = replace(config, iterations=flags.iterations)
        emulated = kind == "cpu" and not has_instructions(config.precision, device)
        compare(name, Contest(config, flags.trl_micro_batch or micro_batch, has_masters), emulated)


if __name__ == "__main__":
    main()
