"""Teach distilgpt2 to finish film reviews on a positive note: SFT, a reward model, then PPO, GRPO or DPO.

    python examples/sentiment/run.py --dataset cornell-movie-review-data/rotten_tomatoes
    python examples/sentiment/run.py --positive rt-polarity.pos --negative rt-polarity.neg

docs/sentiment.md has the results and the method.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from judge import JUDGE, judge
from sentences import add_data_flags, first_words, read_task

import coati
from coati.models import Actor, Critic, RewardModel
from coati.strategies import Strategy, create_strategy
from coati.trainer import DPOTrainer, GRPOTrainer, PPOTrainer, RewardModelTrainer, SFTTrainer


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_data_flags(parser)
    parser.add_argument("--pretrain", default="distilbert/distilgpt2")
    parser.add_argument("--judge", default=JUDGE, help="the classifier that measures the result")
    parser.add_argument("--algorithm", choices=("ppo", "grpo", "dpo"), default="ppo")
    parser.add_argument("--resume", action="store_true", help="reuse the stages that --save_path has already")
    parser.add_argument("--sft_sentences", type=int, default=1000)
    parser.add_argument("--pairs", type=int, default=1500, help="for the reward model; DPO takes half as many")
    parser.add_argument("--num_episodes", type=int, default=40, help="of 16 samples each")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--save_path", type=Path, default=Path("runs/sentiment"))
    return parser.parse_args()


class CenteredRewardTrainer(RewardModelTrainer):
    """A pair fixes only the difference of its scores. This also pulls their sum to 0 (Eisenstein et al., 2023)."""

    def pair_losses(self, chosen, rejected, batch):
        return super().pair_losses(chosen, rejected, batch) + 0.03 * (chosen + rejected) ** 2


def reinforce(flags: argparse.Namespace, strategy: Strategy, sentences: list[str], **settings: Any) -> None:
    actor, reward = Actor(flags.save_path / "sft"), flags.save_path / "reward"
    settings |= {"num_episodes": flags.num_episodes, "experience_batch_size": 16, "max_new_tokens": 16}
    settings |= {"num_update_steps": 2, "train_batch_size": 8, "lr": 4e-5, "lr_scheduler": "linear"}
    if flags.algorithm == "grpo":
        config = coati.GRPOConfig(group_size=4, kl_coef=0.1, **settings)
        trainer = GRPOTrainer(strategy, actor, RewardModel(reward), config)
    else:
        config = coati.PPOConfig(kl_coef=0.09, kl_target=7.5, kl_horizon=160, gae_lambda=0.7, **settings)
        trainer = PPOTrainer(strategy, actor, Critic(reward), RewardModel(reward), config)
    trainer.fit([{"prompt": prompt} for prompt in first_words(sentences)])


def main(flags: argparse.Namespace) -> None:
    train, mixed, held_out = read_task(flags)
    strategy, shared = create_strategy(precision=flags.precision), {"seed": flags.seed, "resume": flags.resume}
    clock = [time.perf_counter()]

    texts = [{"text": sentence} for sentence in mixed[: flags.sft_sentences]]
    config = coati.SFTConfig(lr=1e-4, save_path=flags.save_path / "sft", **shared)
    sft = SFTTrainer(strategy, Actor(flags.pretrain), config).fit(texts)
    clock.append(time.perf_counter())
    path, stages = flags.save_path / flags.algorithm, ("sft", "reward", flags.algorithm)
    if flags.algorithm == "dpo":
        config, stages = coati.DPOConfig(lr=3e-5, warmup_steps=10, save_path=path, **shared), ("sft", "dpo")
        ranker = DPOTrainer(strategy, Actor(sft.path), config).fit(train.pairs()[: flags.pairs // 2], held_out.pairs())
    else:
        config = coati.RewardConfig(
            lr=1e-4, max_epochs=2, warmup_steps=10, save_path=flags.save_path / "reward", **shared
        )
        trainer = CenteredRewardTrainer(strategy, RewardModel(sft.path), config)
        ranker = trainer.fit(train.pairs()[: flags.pairs], held_out.pairs())
        clock.append(time.perf_counter())
        reinforce(flags, strategy, mixed, save_path=path, **shared)
    clock.append(time.perf_counter())

    prompts = held_out.to_judge()
    results = {
        "seconds": {stage: round(clock[i + 1] - clock[i]) for i, stage in enumerate(stages)},
        "reward_accuracy": ranker.metrics[-1]["eval/accuracy"],
        "before": judge(sft.path, sft.path, prompts, flags.judge, flags.seed),
        "after": judge(path, sft.path, prompts, flags.judge, flags.seed),
    }
    (flags.save_path / "results.json").write_text(json.dumps(results, indent=2) + "\n", "utf-8")
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    try:
        main(parse_flags())
    except coati.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
