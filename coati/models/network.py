"""What actor, critic and reward model share: a backbone that turns a ragged batch into hidden states."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from coati.batch import Row, TokenBatch, trial_batch
from coati.errors import brief
from coati.models.attention import IMPLEMENTATION, Attend, PackedAttention
from coati.models.patches import fuse_activations, turn_dropout_off
from coati.models.source import Source
from coati.models.tuning import Tuning

log = logging.getLogger(__name__)


class Network(nn.Module):
    """The fast route packs rows end to end. The plain one, where `pads` is set, pads them on the right."""

    role = ""  # it seeds new weights, so it must never change

    def __init__(self, model: PreTrainedModel, source: Source) -> None:
        super().__init__()
        self.model = model
        self.source = source
        self.family = source.family
        self.causal = not source.is_encoder
        self.first_position = self.family.first_position(model.config)
        self.dropout_rates = turn_dropout_off(model)
        fuse_activations(model)
        self.pads = True

    @property
    def transformer(self) -> PreTrainedModel:
        """The `transformers` model, with any LoRA layers inside it."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    def hidden_states(self, batch: TokenBatch[Row]) -> Tensor:
        """[T, H]"""
        if self.pads:
            tokens, mask = batch.padded(0)
            output = self.transformer.base_model(input_ids=tokens, attention_mask=mask.long(), use_cache=False)
            return output.last_hidden_state[mask]
        attend = PackedAttention(batch.lengths, self.causal, batch.device)
        return self.run_backbone(batch.tokens[None], batch.positions[None], attend).squeeze(0)

    def run_backbone(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The fast route: tokens and positions [B, L] -> [B, L, H], with `attend` in every layer."""
        return self.transformer.base_model(
            input_ids=tokens,
            position_ids=positions + self.first_position,
            attention_mask=tokens.new_ones(1, 1, 1, 1, dtype=torch.bool),  # given four axes, transformers builds none
            use_cache=False,
            coati_attend=attend,
        ).last_hidden_state

    def choose_route(self, obstacle: str | None = None) -> None:
        """Take the fast route unless something stands in its way."""
        original = self.transformer.config._attn_implementation
        if self.family.packs:
            self._use(IMPLEMENTATION)
        elif obstacle := obstacle or self._known_obstacle() or disagreement(self._both_routes):
            self._use(original)
            announce_plain_route(self.transformer.config.model_type, "padded batches", obstacle)

    def _use(self, implementation: str) -> None:
        self.transformer.set_attn_implementation(implementation)
        self.pads = implementation != IMPLEMENTATION

    def _known_obstacle(self) -> str | None:
        """What a short trial would miss."""
        config = self.transformer.config
        if self.family.packs is False or not self.transformer.is_backend_compatible():
            return "its attention cannot be replaced"
        kinds = set(getattr(config, "layer_types", None) or ())
        windowed = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        if kinds - {"full_attention"} or (windowed and not kinds) or config.sub_configs:
            return "not all its layers use full attention"
        return None

    def _both_routes(self) -> tuple[Tensor, Tensor]:
        plain = self.hidden_states(trial_batch())
        self._use(IMPLEMENTATION)
        return plain, self.hidden_states(trial_batch())

    def tune(self, tuning: Tuning, task: str | None, heads: list[str]) -> None:
        self.model = tuning.apply(self.model, self.source, self.role, task, heads)


def disagreement(both_routes: Callable[[], tuple[Tensor, Tensor]]) -> str | None:
    """Why a fast route cannot be trusted for a model that coati does not know, or None if it can."""
    try:
        with torch.no_grad():
            plain, fast = both_routes()
        agree = (plain - fast).abs().max() <= 1e-4 * plain.abs().max()
    except Exception as error:
        return brief(error)
    return None if agree else "the fast route gave other numbers"


@cache
def announce_plain_route(model_type: str, route: str, reason: str) -> None:
    log.info("%s takes the plain route, with %s: %s.", model_type, route, reason)
