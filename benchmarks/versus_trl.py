"""Seconds for one PPO iteration in coati and in TRL 1.12.0, side by side on the CPU in fp32. Run it with `make bench`.

An iteration generates, scores (reference, reward model, critic) and makes one optimizer step for actor and critic.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import workload
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

import coati
from coati.distributed import World
from coati.recipes.ppo import assemble
from coati.recipes.run import Run
from coati.tracking import Tracker


def time_coati(folder: Path, iterations: int) -> list[float]:
    config = coati.PPOConfig(
        pretrain=folder / "actor",
        rm_path=folder / "reward",
        prompt_dataset=[{"prompt": " ".join(map(str, prompt))} for prompt in workload.prompts()],
        max_new_tokens=workload.NEW_TOKENS,
        num_episodes=iterations,
        experience_batch_size=workload.PROMPTS,
        train_batch_size=workload.PROMPTS,
        num_update_steps=1,
        precision="fp32",
        save_path=folder / "coati",
    )
    trainer, _, _ = assemble(Run(config, "ppo", World()), config)
    trainer.collector = replace(
        trainer.collector, sampling=replace(trainer.collector.sampling, stop_tokens=frozenset())
    )
    trainer.fit(tracker := Tracker(None, iterations))
    assert all(
        line["response_length"] == workload.NEW_TOKENS and line["optimizer_steps"] == 1 for line in tracker.history
    )
    print("coati's last iteration:", {key: round(v, 1) for key, v in tracker.history[-1].items() if "time/" in key})
    return [line["time/total"] for line in tracker.history]


def time_trl(folder: Path, iterations: int, micro_batch: int) -> list[float]:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from datasets import Dataset
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    ticks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *arguments: object, **options: object) -> None:
            ticks.append(time.perf_counter())

        on_step_end = on_train_begin

    settings = PPOConfig(
        output_dir=str(folder / "trl"),
        total_episodes=workload.PROMPTS * iterations,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.PROMPTS // micro_batch,
        local_rollout_forward_batch_size=workload.PROMPTS,
        response_length=workload.NEW_TOKENS,
        num_ppo_epochs=1,
        temperature=1.0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        num_sample_generations=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(folder / "actor") for _ in range(2))
    reward, critic = (AutoModelForSequenceClassification.from_pretrained(folder / "reward") for _ in range(2))
    policy.generation_config.eos_token_id = None
    data = Dataset.from_dict({"input_ids": workload.prompts()})
    trainer = PPOTrainer(settings, workload.tokenizer(), policy, reference, reward, data, critic, eval_dataset=data)
    trainer.add_callback(Clock())
    trainer.log = lambda *arguments, **options: None
    trainer.train()
    return [end - start for start, end in pairwise(ticks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=4, help="the first is warm-up")
    parser.add_argument("--trl_micro_batch", type=int, default=8)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, kind in (("actor", AutoModelForCausalLM), ("reward", AutoModelForSequenceClassification)):
            kind.from_config(workload.config(num_labels=1)).save_pretrained(folder / name)
            workload.tokenizer().save_pretrained(folder / name)
        seconds = {"coati": time_coati(folder, flags.iterations)}
        seconds["TRL"] = time_trl(folder, flags.iterations, flags.trl_micro_batch)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, (warm_up, *times) in seconds.items():
        print(f"{name:6} median {medians[name]:5.1f} s of {[round(t, 1) for t in times]}; warm-up {warm_up:.1f} s")
    print(f"coati is {medians['TRL'] / medians['coati']:.2f} times as fast")


if __name__ == "__main__":
    main()
