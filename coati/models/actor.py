import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from coati.batch import Row, TokenBatch, trial_batch
from coati.models.entropy import TiledWithEntropy, with_entropy
from coati.models.experts import BalancingLoss, expert_matrices
from coati.models.heads import LogitTransform, VocabularyHead, ban, placeholder_tokens
from coati.models.lora import adapters_off
from coati.models.network import Network, announce_plain_route, disagreement
from coati.models.source import Source
from coati.models.tuning import Tuning

log = logging.getLogger(__name__)


class ActorNetwork(Network):
    """A causal language model."""

    role = "Actor"

    def __init__(self, source: Source, tuning: Tuning | None = None) -> None:
        tuning = tuning or Tuning()
        super().__init__(tuning.load(source), source)
        self.vocabulary = self.model.config.get_text_config().vocab_size
        self.logit_transform = LogitTransform.of(self.model.config.get_text_config())
        self.placeholders = placeholder_tokens(self.model.config)  # they are never drawn
        is_known = self.family.packs is not None and self.logit_transform == LogitTransform()
        obstacle = None if is_known else disagreement(self._both_heads)
        self.head_is_separate = obstacle is None
        if obstacle:
            announce_plain_route(self.model.config.model_type, "logits at every position", obstacle)
        else:
            self.model.get_output_embeddings().__class__ = VocabularyHead
        self._add_balancing_loss()
        self.choose_route(obstacle)
        self.tune(tuning, "CAUSAL_LM", heads=[])

    def forward(self, batch: TokenBatch[Row]) -> Tensor:
        """Each trained token's log-probability at the batch's temperature: [N], fp32; or with entropies, [N, 2]."""
        targets, before = batch.tokens[batch.trained], batch.trained - 1
        head, teacher = self.transformer.get_output_embeddings(), batch.teacher and batch.teacher(batch)
        temperature, banned = (1.0, ()) if batch.temperature is None else (batch.temperature, self.placeholders)
        if not self.head_is_separate:
            logits = self._all_logits(batch)[before]
        elif isinstance(head, VocabularyHead | ModulesToSaveWrapper):
            hidden = self.family.before_head(self.transformer, self.hidden_states(batch, before))
            function = TiledWithEntropy if batch.with_entropy else None
            return head(hidden, targets, self.logit_transform.at(temperature, banned), function, teacher)
        else:  # an adapter adds to the head's logits, so they must be whole
            logits = self.logits(self.hidden_states(batch, before))
        logits = ban(logits.float() / temperature, banned)
        if batch.with_entropy:
            return with_entropy(logits, targets, teacher)
        return -nn.functional.cross_entropy(logits, targets, reduction="none")

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V]"""
        hidden = self.family.before_head(self.transformer, hidden)
        return self.logit_transform(self.transformer.get_output_embeddings()(hidden))

    def fuse_head(self, backend: str) -> None:
        """Compile the head's passes over each tile of logits."""
        for module in self.modules():
            if isinstance(module, VocabularyHead):
                module.fusing_backend = backend

    def as_reference(self) -> AbstractContextManager[None]:
        """Under LoRA, be the policy that the run started from."""
        return adapters_off(self)

    @contextmanager
    def rounded_once(self) -> Iterator[None]:
        """Give each layer its matrices as autocast would round them, so that decoding reads half the bytes."""
        kind = next(self.parameters()).device.type
        matrices = [(part, "weight") for part in self.modules() if type(part) in (nn.Linear, Conv1D, VocabularyHead)]
        matrices += [(part, name) for part in self.modules() for name in expert_matrices(part)]
        if self.pads:  # its own forward may read a weight's type. Autocast keeps its copies, but not the head's.
            matrices = [(part, name) for part, name in matrices if isinstance(part, VocabularyHead)]
        rounds = torch.is_autocast_enabled(kind)
        exact = {(layer, name): getattr(layer, name) for layer, name in matrices} if rounds else {}
        try:
            for (layer, name), weight in exact.items():
                setattr(layer, name, nn.Parameter(weight.to(torch.get_autocast_dtype(kind)), requires_grad=False))
            yield
        finally:
            for (layer, name), weight in exact.items():
                setattr(layer, name, weight)

    def _all_logits(self, batch: TokenBatch[Row]) -> Tensor:
        """[T, V], through the model's own forward."""
        output, places = self.run_padded(self.transformer, batch)
        return output.logits.flatten(0, 1)[places]

    def _both_heads(self) -> tuple[Tensor, Tensor]:
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            raise NotImplementedError("its head is not a plain linear layer")
        spread = torch.linspace(-50, 50, head.out_features)  # a cap shows only on large logits
        with head.register_forward_hook(lambda _, __, logits: logits + spread):
            return self._all_logits(trial_batch()), self.logits(self.hidden_states(trial_batch()))

    def _add_balancing_loss(self) -> None:
        config = self.model.config.get_text_config()
        coefficient = getattr(self.model, "router_aux_loss_coef", None) or getattr(config, "router_aux_loss_coef", None)
        if not (coefficient and getattr(config, "output_router_logits", False)):
            return

        def both_losses() -> tuple[Tensor, Tensor]:
            self.balancing = balancing = BalancingLoss(coefficient, config.num_experts_per_tok)
            tokens, mask = trial_batch().padded(0)
            wanted = self.model(input_ids=tokens, attention_mask=mask.long(), output_router_logits=True).aux_loss
            self.hidden_states(trial_batch())
            routing = balancing.take()
            return wanted, balancing.part(routing, routing.counts)

        if disagreement(both_losses):
            self.balancing = None
            log.warning("%s asks for a balancing loss of a kind that coati lacks, and gets none.", self.source.label)
