"""Other methods on the sentiment task, from the SFT and reward models that run.py has left in --save_path.

    python examples/sentiment/compare.py kto distill best_of_n --dataset NAME_OR_FOLDER

Distillation learns from run.py's PPO policy. docs/sentiment.md has the results and the method.
"""

import argparse
import json
import sys
from pathlib import Path

from judge import JUDGE, best_of_n, judge
from sentences import Sentences, add_data_flags, first_words, read_task

import coati
from coati.models import Actor
from coati.strategies import create_strategy
from coati.trainer import DistillTrainer, KTOTrainer


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="+", choices=("kto", "distill", "best_of_n"))
    add_data_flags(parser)
    parser.add_argument("--judge", default=JUDGE, help="the classifier that measures the result")
    parser.add_argument("--pairs", type=int, default=400, help="KTO gets both sentences of each, with their labels")
    parser.add_argument("--num_episodes", type=int, default=40, help="of 8 samples each, for distillation")
    parser.add_argument("--save_path", type=Path, default=Path("runs/sentiment"))
    return parser.parse_args()


def train(method: str, flags: argparse.Namespace, lines: Sentences, mixed: list[str]) -> Path:
    """A policy that is there already is not trained again."""
    strategy, actor = create_strategy(), Actor(flags.save_path / "sft")
    settings = {"seed": flags.seed, "resume": True, "save_path": flags.save_path / method}
    if method == "kto":
        pairs = lines.pairs()[: flags.pairs]
        rows = [{"text": pair[side], "label": side == "chosen"} for pair in pairs for side in pair]
        return KTOTrainer(strategy, actor, coati.KTOConfig(lr=4e-5, warmup_steps=5, **settings)).fit(rows).path
    settings |= {"num_episodes": flags.num_episodes, "experience_batch_size": 8, "max_new_tokens": 16}
    config = coati.DistillConfig(lr=7e-5, lr_scheduler="linear", distill_loss="sampled", **settings)
    trainer = DistillTrainer(strategy, actor, Actor(flags.save_path / "ppo"), config=config)
    return trainer.fit([{"prompt": prompt} for prompt in first_words(mixed)]).path


def main(flags: argparse.Namespace) -> None:
    lines, mixed, held_out = read_task(flags)
    prompts, sft = held_out.to_judge(), flags.save_path / "sft"
    for method in flags.methods:
        if method == "best_of_n":
            result = best_of_n(sft, flags.save_path / "reward", prompts, flags.judge, flags.seed)
        else:
            result = judge(train(method, flags, lines, mixed), sft, prompts, flags.judge, flags.seed)
        print(json.dumps({method: result}), flush=True)


if __name__ == "__main__":
    try:
        main(parse_flags())
    except coati.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
