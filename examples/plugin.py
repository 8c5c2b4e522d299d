"""A strategy and a model family from outside the package.

torchrun --nproc_per_node=2 -m coati sft --plugin examples/plugin.py --strategy all_reduce --model gpt_neox
"""

import math

import torch
import torch.distributed as dist

from coati.models import Family, register_family
from coati.strategies import Strategy, TrainingEngine, register_strategy


@register_family
class GPTNeoX(Family):
    name = "gpt_neox"
    model_types = ("gpt_neox",)
    lora_targets = ("query_key_value",)
    tiny = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}  # noqa: RUF012


class AllReduceEngine(TrainingEngine):
    """Data parallelism at its plainest: average each gradient just before the step."""

    def __init__(self, module, compute, config):
        super().__init__(module, compute, config)
        self.optimizer = self.adamw()

    def backward(self, loss):
        loss.backward()

    def update(self, lr):
        gradients = [weight.grad for weight in self.trainable.values()]
        for gradient in gradients if self.world.size > 1 else []:
            dist.all_reduce(gradient.div_(self.world.size))
        norm = torch.nn.utils.get_total_norm(gradients).item()
        if math.isfinite(norm):
            for gradient in gradients:
                gradient /= self.divisor(norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def named_weights(self):
        return ((name, weight.detach()) for name, weight in self.trainable.items())


@register_strategy
class AllReduce(Strategy):
    name = "all_reduce"

    def wrap(self, model, optimizer):
        return AllReduceEngine(self.build(model), self.compute, optimizer)
