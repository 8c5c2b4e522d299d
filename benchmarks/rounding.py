"""How many tokens rounding alone would clip in bf16. The rate is 0, so every true ratio is 1.

python benchmarks/rounding.py HuggingFaceTB/SmolLM2-135M-Instruct distilbert/distilgpt2
"""

import argparse
import tempfile

import torch
from emulated_bf16 import emulate_bf16
from rates import OPENINGS, metrics_of, short_words

import coati
from coati.models import Actor
from coati.strategies import create_strategy
from coati.strategies.precision import has_instructions
from coati.trainer import GRPOTrainer


class Watching(GRPOTrainer):
    def policy_losses(self, log_probs, batch):
        self.log_ratios += batch.split((log_probs - batch.old_log_probs).detach().cpu())
        return super().policy_losses(log_probs, batch)


def measure(model, **settings):
    sizes = {"num_episodes": 1, "experience_batch_size": 128, "max_new_tokens": 96, "kl_coef": 0, **settings}
    with tempfile.TemporaryDirectory() as folder:
        config = coati.GRPOConfig(prompt_dataset=OPENINGS, lr=0, precision="bf16", save_path=folder, **sizes)
        trainer = Watching(create_strategy(), Actor(model), short_words, config)
        trainer.log_ratios = []
        metrics_of(trainer)
    config, replies = trainer.config, trainer.log_ratios
    errors = torch.cat([own.mean().expand_as(own) if config.ratio == "reply" else own for own in replies]).expm1()
    outside = int(((errors < -config.clip_range) | (errors > config.clip_range_high)).sum())
    mean, most = errors.abs().mean(), errors.abs().max()
    return f"{outside} of {len(errors)} tokens are outside the range; ratios are off by {mean:.2g}, at most {most:.2g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--algorithm", default="grpo")
    flags = parser.parse_args()
    if not torch.cuda.is_available() and not has_instructions("bf16", torch.device("cpu")):
        emulate_bf16()
    for model in flags.models:
        print(f"{model}, {flags.algorithm}: {measure(model, algorithm=flags.algorithm)}", flush=True)
