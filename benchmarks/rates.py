"""Short runs at multiples of the default learning rate: a line for each. docs/results.md has the figures.

python benchmarks/rates.py sft HuggingFaceTB/SmolLM2-135M-Instruct --dataset answers.jsonl --lora_rank 8
python benchmarks/rates.py sums HuggingFaceTB/SmolLM2-135M-Instruct --multiples 1 3
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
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


def sft(actor, rows, **settings):
    """50 steps of four rows, and 64 rows that are held out."""
    config = coati.SFTConfig(batch_size=4, dataset=rows[:200], eval_dataset=rows[200:264], **settings)
    return f"held-out loss {metrics_of(SFTTrainer(create_strategy(), actor, config))[-1]['eval/loss']:.3f}"


def words(actor, rows, **settings):
    """GRPO toward short words: the means of the last five of 25 episodes."""
    settings |= {"num_episodes": 25, "experience_batch_size": 16, "max_new_tokens": 6, "template": "none"}
    config = coati.GRPOConfig(prompt_dataset=OPENINGS, **settings)
    last = metrics_of(GRPOTrainer(create_strategy(), actor, short_words, config))[-5:]
    return ", ".join(f"{key} {fmean(line[key] for line in last):.2f}" for key in ("reward", "kl"))


def sums(actor, rows, **settings):
    """GRPO on sums, for 20 episodes: the result on 200 sums that are held out."""
    pairs = [(a, b) for a in range(1, 50) for b in range(1, a + 1)]
    random.Random(0).shuffle(pairs)
    rows = [{"system": "You do sums.", "prompt": f"{a} + {b} = ?", "answer": str(a + b)} for a, b in pairs]
    settings |= {"num_episodes": 20, "max_new_tokens": 12, "prompt_dataset": rows[200:], "eval_dataset": rows[:200]}
    last = metrics_of(GRPOTrainer(create_strategy(), actor, "final_number", coati.GRPOConfig(**settings)))[-1]
    return f"held-out reward {last['eval/reward']:.3f}, kl {last['eval/kl']:.1f}"


def short_rows(file):
    """Those of a JSON Lines file whose question and answer have at most 400 characters together."""
    rows = map(json.loads, Path(file).read_text("utf-8").splitlines())
    names = ("instruction", "input", "output", "question", "answer")
    rows = ({name: row[name] for name in names if name in row} for row in rows)
    return [row for row in rows if len("".join(row.values())) <= 400]


def metrics_of(trainer):
    """Without the export, which would take longer than the run."""
    with running(trainer, saves=False):
        return [trainer.advance().metrics for _ in range(trainer.total_steps)]


if __name__ == "__main__":
    tasks = {"sft": sft, "words": words, "sums": sums}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model")
    parser.add_argument("--dataset", help="for sft (default: the built-in rows)")
    parser.add_argument("--lora_rank", type=int, default=0)
    parser.add_argument("--multiples", nargs="+", type=float, default=[0.15, 1, 3])
    flags = parser.parse_args()
    rates = (SFTTrainer if flags.task == "sft" else GRPOTrainer).default_rates
    rows = short_rows(flags.dataset) if flags.dataset else helpdesk.sft_rows(264)
    for multiple in flags.multiples:
        actor = Actor(flags.model)
        lr = multiple * rates.rate(actor.config.hidden_size, flags.lora_rank > 0)
        with tempfile.TemporaryDirectory() as folder:
            result = tasks[flags.task](actor, rows, lr=lr, lora_rank=flags.lora_rank, save_path=folder, **PLAIN)
        print(f"{flags.task}, rank {flags.lora_rank}, {multiple:g} times, lr {lr:.2g}: {result}", flush=True)
