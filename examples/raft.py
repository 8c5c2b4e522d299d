"""A new algorithm on coati's public names: RAFT, which imitates the best of each prompt's replies (Dong et al., 2023).

python examples/raft.py, or under torchrun
"""

import torch

import coati
from coati.models import Actor
from coati.strategies import create_strategy
from coati.trainer import GRPOTrainer


class RAFTTrainer(GRPOTrainer):
    def advantages(self, trajectories):
        """1 for a reply that is the best of its group and beats another, else 0."""
        advantages = []
        for group in self.groups(trajectories):
            scores = [trajectory.score for trajectory in group]
            for trajectory in group:
                is_best = trajectory.score == max(scores) > min(scores)
                advantages.append(torch.full((trajectory.length,), float(is_best)))
        return advantages

    def token_weights(self, minibatch):
        """A reply that is not imitated has weight 0, so it costs no pass."""
        weights = super().token_weights(minibatch)
        imitated = [bool(trajectory.advantages.any()) for trajectory in minibatch]
        return [weight if keep else 0.0 for weight, keep in zip(weights, imitated, strict=True)]

    def policy_losses(self, log_probs, batch):
        return -batch.advantages * log_probs


def apologises(prompts, completions, **columns):
    return [float(text.startswith("Sorry")) for text in completions]


if __name__ == "__main__":
    start = coati.train_sft(coati.SFTConfig(model="llama", max_steps=200, save_path="runs/raft-start")).path
    config = coati.GRPOConfig(num_episodes=15, lr=5e-4, kl_coef=0, save_path="runs/raft")
    metrics = RAFTTrainer(create_strategy(), Actor(start), reward=apologises, config=config).fit().metrics
    print(f"Replies that apologise: {metrics[0]['reward']:.0%} before, {metrics[-1]['eval/reward']:.0%} after.")
