"""One round of rejection sampling on sums: generate, keep what is right, train on it, and compare with the start."""

import argparse
import json
import random
from pathlib import Path

from coati.cli import main as coati

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pretrain", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--save_path", type=Path, default=Path("runs/rejection"))
flags = parser.parse_args()

sums = [(a, b) for a in range(1, 50) for b in range(1, a + 1)]
random.Random(0).shuffle(sums)
rows = [json.dumps({"system": "You do sums.", "prompt": f"{a} + {b} = ?", "answer": str(a + b)}) for a, b in sums]
held_out, prompts, replies, tuned = (
    str(flags.save_path / name) for name in ("held-out.jsonl", "prompts.jsonl", "replies.jsonl", "sft")
)
flags.save_path.mkdir(parents=True, exist_ok=True)
Path(held_out).write_text("\n".join(rows[:100]))
Path(prompts).write_text("\n".join(rows[100:200]))

start, task = ["--pretrain", flags.pretrain], ["--reward_fn", "final_number", "--max_new_tokens", "12"]
coati(["generate", *start, *task, "--prompt_dataset", prompts, "--samples", "8", "--output", replies, "--resume"])
training = ["--min_score", "1", "--lora_rank", "8", "--batch_size", "8", "--max_epochs", "2"]
coati(["sft", *start, *training, "--dataset", replies, "--save_path", tuned, "--resume"])
coati(["eval", "--pretrain", tuned, "--baseline", flags.pretrain, *task, "--prompt_dataset", held_out])
