"""Other methods on the sentiment task, from the SFT and reward models that run.py has left in --save_path.

    python examples/sentiment/compare.py kto grpo distill best_of_n --dataset NAME_OR_FOLDER

GRPO starts from KTO's policy, and distillation learns from GRPO's. docs/sentiment.md has the results and the method.
"""

import argparse
import json
import sys
from pathlib import Path

from judge import JUDGE, best_of_n, judge
from sentences import Sentences, add_data_flags, first_words, read_sentences

import coati
from coati.models import Actor, RewardModel
from coati.strategies import create_strategy
from coati.trainer import DistillTrainer, GRPOTrainer, KTOTrainer

SAMPLING = {"max_new_tokens": 16, "lr_scheduler": "linear"}
KTO = {"lr": 4e-5, "warmup_steps": 5}
GRPO = {
    "group_size": 4,
    "experience_batch_size": 16,
    "advantage_scale": "batch",
    "kl_coef": 0.1,
    "lr": 4e-5,
    **SAMPLING,
}
DISTILL = {"experience_batch_size": 8, "lr": 5e-5, **SAMPLING}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="+", choices=("kto", "grpo", "distill", "best_of_n"))
    add_data_flags(parser)
    parser.add_argument("--judge", default=JUDGE, help="the classifier that measures the result")
    parser.add_argument("--validate", action="store_true", help="judge training lines that no stage has a label for")
    parser.add_argument("--pairs", type=int, default=400, help="KTO gets both sentences of each, with their labels")
    parser.add_argument("--num_episodes", type=int, default=40, help="of 16 samples for GRPO, and 8 for distillation")
    parser.add_argument("--seed", type=int, default=0, help="of GRPO, distillation and the judge's samples")
    parser.add_argument("--save_path", type=Path, default=Path("runs/sentiment"))
    return parser.parse_args()


def train(method: str, flags: argparse.Namespace, lines: Sentences, mixed: list[str]) -> Path:
    """A policy that is there already is not trained again."""
    folder, strategy = flags.save_path, create_strategy()
    if method == "kto":
        rows = [
            {"text": pair[side], "label": side == "chosen"} for pair in lines.pairs()[: flags.pairs] for side in pair
        ]
        config = coati.KTOConfig(**KTO, save_path=folder / "kto", resume=True)
        return KTOTrainer(strategy, Actor(folder / "sft"), config).fit(rows).path
    prompts = [{"prompt": prompt} for prompt in first_words(mixed)]
    run = {"num_episodes": flags.num_episodes, "seed": flags.seed, "resume": True}
    run["save_path"] = folder / f"{method}-{flags.seed}"
    if method == "grpo":
        actor, reward = Actor(folder / "kto"), RewardModel(folder / "reward")
        return GRPOTrainer(strategy, actor, reward, coati.GRPOConfig(**GRPO, **run)).fit(prompts).path
    student, teacher = Actor(folder / "sft"), Actor(folder / f"grpo-{flags.seed}")
    return DistillTrainer(strategy, student, teacher, config=coati.DistillConfig(**DISTILL, **run)).fit(prompts).path


def main(flags: argparse.Namespace) -> None:
    lines, held_out = read_sentences(flags)
    lines, mixed = lines.shuffled(0)
    lines, validation = lines.split(min(128, flags.held_out))  # far beyond the pairs that run.py trains on
    mixed = [sentence for sentence in mixed if sentence not in validation.positive + validation.negative]
    prompts, sft = (validation if flags.validate else held_out).to_judge(), flags.save_path / "sft"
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
