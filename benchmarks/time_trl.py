"""A workload of `coati bench` in TRL, on the same model and rows. versus_trl.py calls this.

TRL gets what a careful user would give it: no gradient checkpointing, no dropout, no logging, and a tuned micro-batch.
"""

import os
import tempfile
import time
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import Idefics3Processor, PrinterCallback, TrainerCallback

from coati.config.bench import BenchConfig
from coati.distributed.world import World
from coati.models.towers import restore_towers, towers
from coati.seeding import permutation
from coati.tools.bench import peak_memory
from coati.tools.bench.agent import look_up
from coati.tools.bench.task import Task, arbitrary_reward
from coati.tools.bench.workload import Workload

DROPOUTS = ("attn_pdrop", "embd_pdrop", "resid_pdrop", "attention_dropout")


class Tuning(NamedTuple):
    micro_batch: int
    has_masters: bool = True  # coati always keeps fp32 masters


class Clock(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.ticks, self.tokens = trainer, [], []

    def on_train_begin(self, *arguments: object, **options: object) -> None:
        torch.zeros((), device=self.trainer.args.device).item()  # waits for a GPU
        self.ticks.append(time.perf_counter())
        self.tokens.append(getattr(self.trainer, "_total_train_tokens", 0))

    on_step_end = on_train_begin


def time_trl(config: BenchConfig, tuning: Tuning) -> dict[str, Any]:
    os.environ |= {"TRL_EXPERIMENTAL_SILENCE": "1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    import datasets
    import trl

    datasets.disable_progress_bars()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length
    device = World.alone().device
    workload = Workload.of(config, device.type == "cuda")
    task = Task.open(config, workload, ranks=1)
    task.source.config.update({name: 0.0 for name in DROPOUTS if hasattr(task.source.config, name)})

    half = torch.bfloat16 if config.precision == "bf16" else torch.float32
    restore_towers(model := task.source.load())
    model.to(torch.float32 if tuning.has_masters else half)
    if model.dtype != half:
        os.environ["ACCELERATE_MIXED_PRECISION"] = config.precision  # PPOTrainer does not hand `bf16=True` on
    model.get_output_embeddings().register_forward_hook(partial(require_updates_in, half))
    micro_batch = min(tuning.micro_batch, workload.experience_batch_size)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": workload.experience_batch_size // micro_batch,
            "use_cpu": device.type == "cpu",
            "bf16": config.precision == "bf16",
            "gradient_checkpointing": False,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        if workload.is_supervised:
            trainer = supervised_trainer(task, model, settings, config.seed)
        elif workload.command == "grpo":
            trainer = grpo_trainer(task, model, settings)
        else:
            trainer = ppo_trainer(task, model, settings, half)
        trainer.add_callback(clock := Clock(trainer))
        trainer.remove_callback(PrinterCallback)
        trainer.log = lambda *arguments, **options: None
        trainer.train()

    warm_up, *seconds = (end - start for start, end in pairwise(clock.ticks))
    result = {"version": trl.__version__, "warm_up_seconds": warm_up, "iteration_seconds": seconds}
    if workload.command == "grpo":
        result["response_length"] = fmean(trainer._metrics["train"]["completions/mean_length"][1:])
    if workload.is_supervised:
        result["iteration_tokens"] = [end - start for start, end in pairwise(clock.tokens[1:])]
    return result | {"peak_memory_gib": peak_memory(device) / 2**30}


def require_updates_in(dtype: torch.dtype, head: torch.nn.Module, inputs: object, logits: torch.Tensor) -> None:
    if logits.requires_grad and logits.dtype != dtype:
        raise RuntimeError(f"TRL updates in {logits.dtype} and coati in {dtype}, so their times do not compare.")


def ppo_trainer(task: Task, policy: Any, settings: dict[str, Any], half: torch.dtype) -> Any:
    from datasets import Dataset
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    source, classifier = task.source, task.source.as_classifier(new_head=True)
    reference, critic, reward = source.load().to(half), classifier.load().to(policy.dtype), classifier.load().to(half)
    policy.generation_config.eos_token_id = None
    config = PPOConfig(
        **settings,
        total_episodes=len(task.items) * (task.workload.iterations + 1),
        local_rollout_forward_batch_size=len(task.items),
        response_length=task.workload.max_new_tokens,
        stop_token_id=next(iter(task.stop_tokens), None),
        num_ppo_epochs=1,
        temperature=1.0,
        num_sample_generations=0,
    )
    data = Dataset.from_dict({"input_ids": [item.prompt for item in task.items]})
    return PPOTrainer(config, source.tokenizer, policy, reference, reward, data, critic, eval_dataset=data)


def grpo_trainer(task: Task, model: Any, settings: dict[str, Any]) -> Any:
    """It generates an iteration's samples in one batch, and holds no reference."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    workload, tokenizer, is_agent = task.workload, task.source.tokenizer, task.workload.turns > 1
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *sorted(task.stop_tokens)]
    config = GRPOConfig(
        **settings,
        beta=0,
        num_generations=workload.group_size,
        max_completion_length=task.max_len - workload.max_input_len if is_agent else workload.max_new_tokens,
        max_tool_calling_iterations=workload.turns - 1 if is_agent else None,
        max_steps=workload.iterations + 1,
    )
    options = {"processing_class": tokenizer, "tools": [look_up] if is_agent else None}
    if workload.has_images:
        processor = task.source.processor
        options["processing_class"] = Idefics3Processor(processor.pixels, tokenizer, 64, tokenizer.chat_template)
        config.generation_kwargs = {"suppress_tokens": [processor.token]}  # a drawn placeholder would crash it
        for tower in towers(model):
            tower.requires_grad_(False)  # as in coati
    return GRPOTrainer(model, arbitrary_reward, args=config, train_dataset=Dataset.from_list(task.rows), **options)


def supervised_trainer(task: Task, model: Any, settings: dict[str, Any], seed: int) -> Any:
    """It warms up on the rows that coati does. The rest are sorted, as `group_by_length` would on a large dataset."""
    import trl
    from datasets import Dataset

    lengths = [len(item.prompt) + max(map(len, item.answers)) + 1 for item in task.items]
    order, size, rows = permutation(len(lengths), seed, "data", 0), task.workload.experience_batch_size, task.rows
    data = Dataset.from_list([rows[index] for index in [*order[:size], *sorted(order[size:], key=lengths.__getitem__)]])
    settings = settings | {"num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    if task.workload.command == "sft":
        kind, config = trl.SFTTrainer, trl.SFTConfig(**settings)
    else:  # like coati, it scores the reference before the first step
        kind, config = trl.DPOTrainer, trl.DPOConfig(**settings, precompute_ref_log_probs=True)
    return kind(model, args=config, train_dataset=data, processing_class=task.source.tokenizer)
