from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from coati.batch import Row, TokenBatch, trial_batch
from coati.models.heads import VocabularyHead
from coati.models.lora import adapters_off
from coati.models.network import Network, announce_plain_route, disagreement
from coati.models.source import Source
from coati.models.tuning import Tuning


class ActorNetwork(Network):
    """A causal language model."""

    role = "Actor"

    def __init__(self, source: Source, tuning: Tuning | None = None) -> None:
        super().__init__(source.load(), source)
        self.vocabulary = self.model.config.get_text_config().vocab_size
        # Some families scale or cap their logits after the head, so only their own forward gives them.
        obstacle = disagreement(self._both_heads) if self.family.packs is None else None
        self.head_is_separate = obstacle is None
        if obstacle:
            announce_plain_route(self.model.config.model_type, "logits at every position", obstacle)
        else:
            self.model.get_output_embeddings().__class__ = VocabularyHead
        self.choose_route(obstacle)
        self.tune(tuning or Tuning(), "CAUSAL_LM", heads=[])

    def forward(self, batch: TokenBatch[Row]) -> Tensor:
        """The log-probability of each trained token at the batch's temperature: [N], fp32."""
        targets, before = batch.tokens[batch.trained], batch.trained - 1
        if not self.head_is_separate:
            logits = self._all_logits(batch)[before].float() / batch.temperature
            return -nn.functional.cross_entropy(logits, targets, reduction="none")
        hidden = self.family.before_head(self.transformer, self.hidden_states(batch)[before])
        return self.transformer.get_output_embeddings()(hidden, targets, batch.temperature)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V]"""
        return self.transformer.get_output_embeddings()(self.family.before_head(self.transformer, hidden))

    def as_reference(self) -> AbstractContextManager[None]:
        """Under LoRA, be the policy that the run started from."""
        return adapters_off(self)

    @contextmanager
    def rounded_once(self) -> Iterator[None]:
        """Give each linear layer its weight as autocast would round it, so that decoding reads half the bytes."""
        kind = next(self.parameters()).device.type
        layers: list[Any] = [part for part in self.modules() if type(part) in (nn.Linear, Conv1D, VocabularyHead)]
        exact = {layer: layer.weight for layer in layers} if torch.is_autocast_enabled(kind) and not self.pads else {}
        try:
            for layer, weight in exact.items():
                layer.weight = nn.Parameter(weight.to(torch.get_autocast_dtype(kind)), requires_grad=False)
            yield
        finally:
            for layer, weight in exact.items():
                layer.weight = weight

    def _all_logits(self, batch: TokenBatch[Row]) -> Tensor:
        tokens, mask = batch.padded(0)
        return self.transformer(input_ids=tokens, attention_mask=mask.long(), use_cache=False).logits[mask]

    def _both_heads(self) -> tuple[Tensor, Tensor]:
        if type(self.model.get_output_embeddings()) is not nn.Linear:
            raise NotImplementedError("its head is not a plain linear layer")
        # A cap shows only on large logits, which a short trial may not reach.
        if getattr(self.model.config.get_text_config(), "final_logit_softcapping", None):
            raise NotImplementedError("it caps its logits")
        return self._all_logits(trial_batch()), self.logits(self.hidden_states(trial_batch()))
