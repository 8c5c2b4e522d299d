"""Short runs at rates around `--lr auto`: a line for each. docs/after.md has the figures.

python benchmarks/rates.py sft distilbert/distilgpt2 --lora_rank 8 --rates default 0.33 1 3
"""

import argparse
import tempfile
from statistics import fmean

import coati
from coati.embedded import helpdesk
from coati.models import Actor
from coati.strategies import create_strategy
from coati.trainer import GRPOTrainer, SFTTrainer
from coati.trainer.base import running

PLAIN = {"precision": "fp32", "eval_start": False}
OPENINGS = [
    {"prompt": f"{who} {did}"}
    for who in ("My uncle", "The committee", "Our teacher", "A stranger")
    for did in ("described", "remembered", "explained that", "finally")
]


def short_words(prompts, completions, **columns):
    """The share of a reply's words that have up to three letters. Any language model can learn to raise it."""
    return [fmean([word.isalpha() and len(word) <= 3 for word in text.split()] or [0]) for text in completions]


def sft(actor, **settings):
    rows = helpdesk.sft_rows(64)
    config = coati.SFTConfig(batch_size=4, dataset=rows[:48], eval_dataset=rows[48:], **settings)
    return f"held-out loss {metrics_of(SFTTrainer(create_strategy(), actor, config))[-1]['eval/loss']:.2f}"


def grpo(actor, **settings):
    settings |= {"num_episodes": 25, "experience_batch_size": 16, "max_new_tokens": 6, "template": "none"}
    config = coati.GRPOConfig(prompt_dataset=OPENINGS, **settings)
    last = metrics_of(GRPOTrainer(create_strategy(), actor, short_words, config))[-5:]
    return ", ".join(f"{key} {fmean(line[key] for line in last):.2f}" for key in ("reward", "kl"))


def metrics_of(trainer):
    """Without the export, which would take longer than the run."""
    with running(trainer):
        return [trainer.advance().metrics for _ in range(trainer.total_steps)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("sft", "grpo"))
    parser.add_argument("models", nargs="+")
    parser.add_argument("--lora_rank", type=int, default=0)
    parser.add_argument("--rates", nargs="+", default=["default", "1", "3"], help="default, or a multiple of auto")
    flags = parser.parse_args()
    run, rates = (sft, SFTTrainer.default_rates) if flags.command == "sft" else (grpo, GRPOTrainer.default_rates)
    for model in flags.models:
        for name in flags.rates:
            actor, is_default = Actor(model), name == "default"
            lr = rates.rate(actor.config.hidden_size, flags.lora_rank > 0, auto=not is_default)
            lr *= 1 if is_default else float(name)
            with tempfile.TemporaryDirectory() as folder:
                result = run(actor, lr=lr, lora_rank=flags.lora_rank, save_path=folder, **PLAIN)
            print(f"{flags.command}, {model}, rank {flags.lora_rank}, {name}, lr {lr:.2g}: {result}", flush=True)
