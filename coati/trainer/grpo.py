"""GRPO: no critic. A reply's advantage is how it compares with the other replies to its prompt."""

from itertools import groupby

import torch

from coati.config import GRPOConfig
from coati.objectives.advantages import group_advantages
from coati.trainer.experience import Sample
from coati.trainer.on_policy import OnPolicyTrainer, actor_metrics
from coati.trainer.rl_losses import Experience
from coati.trainer.stages import Stopwatch


class GRPOTrainer(OnPolicyTrainer):
    config: GRPOConfig

    @property
    def group_size(self) -> int:
        return self.config.group_size

    def train_on(self, samples: list[Sample], scores: list[float], watch: Stopwatch) -> dict[str, float]:
        with watch("update"):
            sizes = [len(list(group)) for _, group in groupby(samples, lambda sample: sample.index // self.group_size)]
            groups = torch.tensor(scores, dtype=torch.float64).split(sizes)
            advantages = [group_advantages(group, self.config.advantage == "leave_one_out") for group in groups]
            experience = [
                Experience.of(sample, advantage.float().repeat(len(sample.reply.tokens)), self.config.importance_cap)
                for sample, advantage in zip(samples, torch.cat(advantages), strict=True)
            ]
            steps = []
            for minibatch in self.minibatches(len(samples)):
                steps.append(self.update_actor([experience[index] for index in minibatch], self.kl.coef))
                self.count(steps[-1])
        return actor_metrics(steps) | {"tied_groups": sum(not group.any() for group in advantages) / len(groups)}
