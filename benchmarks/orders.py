"""How many samples each order of prompts needs to reach a held-out reward. docs/tasks.md has the figures.

python benchmarks/orders.py    # about two minutes of one core

A tiny Llama answers with one letter. Of its 400 prompts, 45% are solved (`copy`, which SFT has taught), 45% are
hopeless (`guess`, whose answer is a secret word) and 10% can be learnt (`class`: SFT has taught the four letters that
may be the answer, but not which key has which). The held-out prompts are new, and are half `copy` and half `class`, so
that forgetting would show too.
"""

import argparse
import logging
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

import coati
from coati.models import Actor
from coati.strategies import create_strategy
from coati.trainer import GRPOTrainer
from coati.trainer.base import running

TARGET, MOST_SAMPLES = 0.9, 64_000
KEYS, CLASSES = "abcdefgh", "WXYZ"
METHODS = {
    "shuffled": {},
    "adaptive": {"prompt_order": "adaptive"},
    "dynamic_sampling": {"dynamic_sampling": True},
}


def rows(kind, count, numbers, rng):
    """Prompts such as `+417c`: the kind's sign, a number that does not matter, and a key."""
    for index in range(count):
        key = KEYS[index % len(KEYS)]
        answer = {"copy": key, "class": CLASSES[index % len(CLASSES)], "guess": f"secret{rng.random()}"}[kind]
        sign = {"copy": "=", "class": "+", "guess": "?"}[kind]
        yield {"prompt": f"{sign}{rng.choice(numbers)}{key}", "answer": answer}


def is_right(completions, answer, **columns):
    return [float(text == wanted) for text, wanted in zip(completions, answer, strict=True)]


def starting_model(folder):
    rng, numbers = random.Random(0), range(100, 1000)
    examples = [{"prompt": row["prompt"], "completion": row["answer"]} for row in rows("copy", 3200, numbers, rng)]
    for kind in ("class", "guess"):
        examples += [
            {"prompt": row["prompt"], "completion": rng.choice(CLASSES)} for row in rows(kind, 3200, numbers, rng)
        ]
    config = coati.SFTConfig(model="llama", dataset=examples, batch_size=32, lr=1e-3, template="none", save_path=folder)
    return coati.train_sft(config).path


def samples_needed(model, seed, folder, settings):
    """Every sample that was drawn for training until the target was met, or None; and the number of episodes."""
    rng, seen, new = random.Random(seed), range(100, 800), range(800, 1000)
    prompts = [*rows("copy", 180, seen, rng), *rows("guess", 180, seen, rng), *rows("class", 40, seen, rng)]
    held_out = [*rows("copy", 128, new, rng), *rows("class", 128, new, rng)]
    settings = settings | {"experience_batch_size": 64, "train_batch_size": 64, "group_size": 8, "max_new_tokens": 1}
    settings |= {"num_episodes": MOST_SAMPLES // 64, "eval_every": 5, "kl_coef": 0, "template": "none", "seed": seed}
    config = coati.GRPOConfig(prompt_dataset=prompts, eval_dataset=held_out, lr=5e-4, save_path=folder, **settings)
    trainer, samples = GRPOTrainer(create_strategy(), Actor(model), is_right, config), 0
    with running(trainer, saves=False):
        while samples < MOST_SAMPLES:
            metrics = trainer.advance().metrics
            samples += 64 + 8 * metrics.get("replaced_groups", 0)
            if metrics.get("eval/reward", 0) >= TARGET:
                return samples, trainer.step
    return None, trainer.step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        model = starting_model(Path(folder, "sft"))
        for method in flags.methods:
            results = [
                samples_needed(model, seed, Path(folder, f"{method}{seed}"), METHODS[method]) for seed in flags.seeds
            ]
            samples, episodes = zip(*results, strict=True)
            mean = f"{fmean(samples):.0f}" if all(samples) else f"not reached in {MOST_SAMPLES}"
            print(f"{method}: samples {samples}, mean {mean}; episodes {episodes}", flush=True)
    print(f"{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
