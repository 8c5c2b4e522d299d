"""Teach distilgpt2 to finish film reviews on a positive note: SFT, a reward model, then PPO.

    python examples/sentiment/run.py --dataset cornell-movie-review-data/rotten_tomatoes
    python examples/sentiment/run.py --positive rt-polarity.pos --negative rt-polarity.neg

docs/sentiment.md has the results and the method.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path

from judge import JUDGE, judge
from sentences import Sentences, first_words, from_dataset, from_files

import coati


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", help="a `datasets` name or folder with text and label (1 is positive)")
    parser.add_argument("--positive", help="instead: a text file with a positive sentence on each line")
    parser.add_argument("--negative", help="and one with negative sentences")
    parser.add_argument("--held_out", type=int, default=331, help="the last so many of each kind are never trained on")
    parser.add_argument("--pretrain", default="distilbert/distilgpt2")
    parser.add_argument("--judge", default=JUDGE, help="the classifier that measures the result")
    parser.add_argument("--sft_sentences", type=int, default=1000)
    parser.add_argument("--pairs", type=int, default=2400)
    parser.add_argument("--num_episodes", type=int, default=40, help="of 32 samples each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--save_path", type=Path, default=Path("runs/sentiment"))
    flags = parser.parse_args()
    if bool(flags.dataset) == bool(flags.positive and flags.negative):
        parser.error("give either --dataset, or both --positive and --negative")
    return flags


def pairs(sentences: Sentences) -> list[dict[str, str]]:
    return [{"chosen": good, "rejected": bad} for good, bad in zip(*sentences, strict=False)]


def main(flags: argparse.Namespace) -> None:
    everything = from_dataset(flags.dataset) if flags.dataset else from_files(flags.positive, flags.negative)
    train, held_out = everything.split(flags.held_out)
    rng = random.Random(flags.seed)
    train = Sentences(*(rng.sample(kind, len(kind)) for kind in train))
    mixed = rng.sample(train.positive + train.negative, len(train.positive) + len(train.negative))
    shared = {"seed": flags.seed, "precision": flags.precision}
    clock = [time.perf_counter()]

    sft = coati.train_sft(
        coati.SFTConfig(
            pretrain=flags.pretrain,
            dataset=[{"text": sentence} for sentence in mixed[: flags.sft_sentences]],
            lr=1e-4,
            save_path=flags.save_path / "sft",
            **shared,
        )
    )
    clock.append(time.perf_counter())
    reward = coati.train_reward_model(
        coati.RewardConfig(
            pretrain=sft.path,
            dataset=pairs(train)[: flags.pairs],
            eval_dataset=pairs(held_out),
            lr=1e-4,
            warmup_steps=10,
            save_path=flags.save_path / "reward",
            **shared,
        )
    )
    clock.append(time.perf_counter())
    ppo = coati.train_ppo(
        coati.PPOConfig(
            pretrain=sft.path,
            rm_path=reward.path,
            prompt_dataset=[{"prompt": prompt} for prompt in first_words(mixed)],
            max_new_tokens=16,
            num_episodes=flags.num_episodes,
            experience_batch_size=32,
            train_batch_size=16,
            num_update_steps=1,
            lr=4e-5,
            lr_scheduler="linear",
            kl_coef=0.3,
            kl_target=8,  # a fixed coefficient ends at a KL that varies with the reward model
            kl_horizon=128,
            save_path=flags.save_path / "ppo",
            **shared,
        )
    )
    clock.append(time.perf_counter())

    prompts = first_words(held_out.positive)[:128] + first_words(held_out.negative)[:128]
    results = {
        "seconds": {stage: round(clock[i + 1] - clock[i]) for i, stage in enumerate(("sft", "reward", "ppo"))},
        "reward_accuracy": reward.metrics[-1]["eval/accuracy"],
        "before": judge(sft.path, sft.path, prompts, flags.judge, flags.seed),
        "after": judge(ppo.path, sft.path, prompts, flags.judge, flags.seed),
    }
    (flags.save_path / "results.json").write_text(json.dumps(results, indent=2) + "\n", "utf-8")
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    try:
        main(parse_flags())
    except coati.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
