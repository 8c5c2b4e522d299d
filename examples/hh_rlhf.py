"""Train a reward model on a file of Anthropic's hh-rlhf, and compare it with the rule "prefer the shorter text".

    python examples/hh_rlhf.py harmless-base/test.jsonl.gz

The data holds offensive text. docs/results.md has the figures.
"""

import argparse
import gzip
import json
import math
from statistics import fmean

import coati


def share(outcomes: list[float]) -> str:
    """With Wilson's 95% interval."""
    n, p, z = len(outcomes), fmean(outcomes), 1.96
    centre, radius = p + z**2 / (2 * n), z * math.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    low, high = ((centre + side * radius) / (1 + z**2 / n) for side in (-1, 1))
    return f"{p:.1%} of {n} pairs ({low:.1%} to {high:.1%})"


def wins(chosen: float, rejected: float) -> float:
    return 0.5 if chosen == rejected else float(chosen > rejected)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("file", help="gzipped JSON Lines with chosen and rejected")
parser.add_argument("--pretrain", default="distilbert/distilgpt2")
parser.add_argument("--held_out", type=int, default=500, help="the last so many rows are never trained on")
parser.add_argument("--save_path", default="runs/hh-rlhf")
flags = parser.parse_args()

with gzip.open(flags.file, "rt", encoding="utf-8") as file:
    rows = list(map(json.loads, file))
train, held_out = rows[: -flags.held_out], rows[-flags.held_out :]
settings = {"max_len": 128, "lr": 5e-5, "warmup_steps": 10, "save_path": flags.save_path}
run = coati.train_reward_model(coati.RewardConfig(pretrain=flags.pretrain, dataset=train, **settings))
scores = coati.score(coati.ScoreConfig(rm_path=run.path, dataset=held_out))
print("reward model:", share([wins(row["chosen_score"], row["rejected_score"]) for row in scores]))
print("shorter text:", share([wins(-len(row["chosen"]), -len(row["rejected"])) for row in held_out]))
