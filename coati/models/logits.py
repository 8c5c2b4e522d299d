"""The product of hidden states and an output layer, without rounding it to bf16.

bf16 holds a logit of 20 in steps of 0.125, and one of GPT-2's, which lie near -100, in steps of 0.5. The sampler and
the training pass would round differently, and PPO would clip tokens whose probability has not changed.
"""

import torch
from torch import Tensor

FREQUENT_TOKENS = 1024  # a vocabulary starts with its most frequent ones


class RawLogits:
    """Those of hidden states [N, H], for any part of the vocabulary. The product is made in the type of the states."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        if hidden.dtype == torch.bfloat16 and not hidden.is_cuda:
            self._near_top = (hidden @ weight[:FREQUENT_TOKENS].to(hidden.dtype).T).amax(1, keepdim=True)

    def __getitem__(self, tile: slice) -> Tensor:
        """[N, tile]. For states in bf16, it is in fp32."""
        hidden, weight = self.hidden, self.weight[tile].to(self.hidden.dtype)
        bias = None if self.bias is None else self.bias[tile].to(hidden.dtype)
        if hidden.dtype != torch.bfloat16:
            return torch.nn.functional.linear(hidden, weight, bias)
        if hidden.is_cuda:
            with torch.autocast("cuda", enabled=False):
                logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:  # A CPU adds up in fp32 too, but always rounds. So it rounds the distance from the top, which is small.
            logits = torch.addmm(-self._near_top, hidden, weight.T) + self._near_top.float()
        return logits if bias is None else logits.add_(bias)
