from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from coati.batch import Row, TokenBatch
from coati.models.lora import adapters_off
from coati.models.network import Network, Tuning, announce_plain_route, disagreement, trial_batch
from coati.models.source import Source


def rows_per_head_call(vocabulary: int, device: torch.device) -> int:
    """Bounds the logits that exist at any one time: 256 MiB of them on a GPU, 64 MiB on a CPU."""
    return max(1, 2 ** (26 if device.type == "cuda" else 24) // vocabulary)


class Actor(Network):
    """A causal language model."""

    def __init__(self, source: Source, tuning: Tuning | None = None) -> None:
        super().__init__(source.load(), source)
        self.vocabulary = self.model.config.get_text_config().vocab_size
        # Some families scale or cap their logits after the head, so only their own forward gives them.
        obstacle = disagreement(self._both_heads) if self.family.packs is None else None
        self.head_is_separate = obstacle is None
        if obstacle:
            announce_plain_route(self.model.config.model_type, "logits at every position", obstacle)
        self.choose_route(obstacle)
        self.tune(tuning or Tuning(), "CAUSAL_LM", heads=[])

    def forward(self, batch: TokenBatch[Row]) -> Tensor:
        """The log-probability of each trained token at the batch's temperature: [N], fp32."""
        targets = batch.tokens[batch.trained]
        if not self.head_is_separate:
            return _picked(self._all_logits(batch)[batch.trained - 1], targets, batch.temperature)
        hidden = self.hidden_states(batch)[batch.trained - 1]
        size = rows_per_head_call(self.vocabulary, batch.device)
        # With several chunks, none of their logits are kept for the backward pass.
        head = self._recomputed_log_probs if len(hidden) > size and torch.is_grad_enabled() else self._log_probs
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([head(states, tokens, batch.temperature) for states, tokens in chunks])

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V]"""
        return self.family.logits(self.transformer, hidden)

    def as_reference(self) -> AbstractContextManager[None]:
        """Under LoRA, be the policy that the run started from."""
        return adapters_off(self)

    def _log_probs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return _picked(self.logits(hidden), targets, temperature)

    def _recomputed_log_probs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return checkpoint(self._log_probs, hidden, targets, temperature, use_reentrant=False, preserve_rng_state=False)

    def _all_logits(self, batch: TokenBatch[Row]) -> Tensor:
        tokens, mask = batch.padded(0)
        return self.transformer(input_ids=tokens, attention_mask=mask.long(), use_cache=False).logits[mask]

    def _both_heads(self) -> tuple[Tensor, Tensor]:
        # A cap shows only on large logits, which a short trial may not reach.
        if getattr(self.model.config.get_text_config(), "final_logit_softcapping", None):
            raise NotImplementedError("it caps its logits")
        return self._all_logits(trial_batch()), self.logits(self.hidden_states(trial_batch()))


def _picked(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
