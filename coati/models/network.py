"""What actor, critic and reward model share: a backbone that turns a ragged batch into hidden states."""

import logging
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from coati.batch import Row, TokenBatch, trial_batch
from coati.deferred import only_looking
from coati.errors import UserError, brief
from coati.models.attention import IMPLEMENTATION, Attend, PackedAttention, Scoring, TwoWayAttention
from coati.models.experts import BalancingLoss, autocast_experts
from coati.models.recurrence import (
    RECURRENT_LAYERS,
    PackedRecurrence,
    Recurrence,
    plug_recurrent_layers,
    without_gpu_kernels,
)
from coati.models.source import Source
from coati.models.tuning import Tuning
from coati.models.vision import Vision
from coati.prefixes import PrefixTree, take

log = logging.getLogger(__name__)

_ATTENTION = ("full_attention", "sliding_attention")
_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_prob|drop_path|jitter")
_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "BloomGelu")


class Network(nn.Module):
    """The fast route packs rows end to end, a shared prefix once. The plain one (`pads`) pads them on the right."""

    role = ""  # it seeds new weights, so it must never change

    def __init__(self, model: PreTrainedModel, source: Source) -> None:
        super().__init__()
        self.model = model
        self.source = source
        self.family = source.family
        self.causal = not source.is_encoder
        self.first_position = self.family.first_position(model.config)
        turn_dropout_off(model)
        fuse_activations(model)
        autocast_experts(model)
        self.is_hybrid = model.config.get_text_config().model_type in RECURRENT_LAYERS
        if self.is_hybrid:
            plug_recurrent_layers(model)
        self.vision = Vision(model, source)
        self.pads, self.recomputes = True, False
        self.balancing: BalancingLoss | None = None

    @property
    def transformer(self) -> PreTrainedModel:
        """The `transformers` model, with any LoRA layers inside it."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def backbone(self) -> PreTrainedModel:
        """What turns tokens into hidden states: of a multimodal model, only its language model."""
        base = self.transformer.base_model
        return base if base.config.get_text_config() is base.config else base.get_decoder()

    @property
    def shares_prefixes(self) -> bool:
        return self.causal and not self.pads

    def hidden_states(self, batch: TokenBatch[Row], at: Tensor | None = None) -> Tensor:
        """[T, H]; or only [N, H], `at` these indices into the batch's tokens."""
        if self.pads:  # only the wrapper around the language model builds a mask that is two-way in images
            output, places = self.run_padded(self.vision.base if self.vision.is_two_way else self.backbone, batch)
        else:
            output, places = self._run_tree([row.tokens for row in batch.rows], batch.device)
        return take(output.last_hidden_state.flatten(0, 1), places if at is None else places[at])

    def run_padded(self, model: nn.Module, batch: TokenBatch[Row]) -> tuple[Any, Tensor]:
        """The plain route: `model`'s output, and the places [T] of the batch's tokens among its B * L positions."""
        tokens, mask = batch.padded(0)
        with self.vision.right_padded([row.tokens for row in batch.rows], mask) as inputs:
            output = model(input_ids=tokens, attention_mask=mask.long(), use_cache=False, **inputs)
        places = mask.flatten().nonzero().squeeze(1)
        self._record_routing(output, places, mask.numel())
        return output, places

    def _run_tree(self, rows: list[list[int]], device: torch.device) -> tuple[Any, Tensor]:
        """The fast route: the backbone's output, and the places [T] of the rows' tokens among those computed."""
        self.vision.check_places(rows)
        tree = PrefixTree(rows, device, self.shares_prefixes)
        attend: Attend = PackedAttention(tree.lengths, self.causal, device, tree)
        if any(spans := [self.vision.two_way_spans(row) for row in rows]):
            attend = TwoWayAttention(attend, tree, spans)
        positions = tree.positions[None]
        if (spatial := self.vision.positions_of_rows(rows, tree.borrowed)) is not None:
            positions = spatial[:, None].to(device)
        with self.vision.placing(tree.computed, device):
            output = self._run_packed(tree.tokens[None], positions, attend, PackedRecurrence(tree))
        self._record_routing(output, tree.places, len(tree.tokens))
        return output, tree.places

    def run_backbone(self, tokens: Tensor, positions: Tensor, attend: Attend, recurrence: Recurrence) -> Tensor:
        """The fast route: tokens [B, L] and positions [B, L] or [3, B, L] -> [B, L, H].

        Each layer uses `attend` or `recurrence`. Tokens with images need a `vision.placing` block around the call.
        """
        return self._run_packed(tokens, positions, attend, recurrence).last_hidden_state

    def _run_packed(self, tokens: Tensor, positions: Tensor, attend: Attend, recurrence: Recurrence) -> Any:
        return self.backbone(
            input_ids=tokens,
            position_ids=positions + self.first_position,
            attention_mask=tokens.new_ones(1, 1, 1, 1, dtype=torch.bool),  # given four axes, transformers builds none
            use_cache=False,
            coati_attend=attend,
            **({"coati_recurrence": recurrence} if self.is_hybrid else {}),
        )

    def _record_routing(self, output: Any, places: Tensor, positions: int) -> None:
        if self.balancing is not None:
            self.balancing.record(output.router_logits, places.bincount(minlength=positions))

    def choose_route(self, obstacle: str | None = None) -> None:
        """Take the fast route unless something stands in its way."""
        config = self.backbone.config
        # Some versions of transformers default to a kernel that leaves the cap out.
        plain = "eager" if getattr(config, "attn_logit_softcapping", None) else config._attn_implementation
        if self.family.packs:
            self._use(IMPLEMENTATION)
        elif obstacle := obstacle or self._known_obstacle() or disagreement(lambda: self._both_routes(plain)):
            self._use(plain)
            announce_plain_route(self.transformer.config.model_type, "padded batches", obstacle)

    def _use(self, implementation: str) -> None:
        self.backbone.set_attn_implementation(implementation)
        self.pads = implementation != IMPLEMENTATION

    def _known_obstacle(self) -> str | None:
        """What a short trial would miss."""
        if obstacle := _other_layers(self.backbone.config):
            return obstacle
        if self.family.packs is False or not (self.is_hybrid or self.backbone.is_backend_compatible()):
            return "its attention cannot be replaced"
        return None

    def _both_routes(self, plain: str) -> tuple[Tensor, Tensor]:
        self._use(plain)
        wanted = self.hidden_states(trial_batch())
        self._use(IMPLEMENTATION)
        self._check_layers()
        return wanted, self.hidden_states(trial_batch())

    def _check_layers(self) -> None:
        """A trial is shorter than a window, and some families put theirs only into the mask, which is not built."""
        config, scorings = self.backbone.config, list[Scoring]()

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            scorings.append(scoring)
            return PackedAttention([1], self.causal, query.device)(query, key, value, scoring)

        tree = PrefixTree([[5]], torch.device("cpu"))
        self.run_backbone(tree.tokens[None], tree.positions[None], attend, PackedRecurrence(tree))
        window = getattr(config, "sliding_window", None) or None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(scorings)
        windows = [window if kind == "sliding_attention" else None for kind in kinds if kind in _ATTENTION]
        if [scoring.window for scoring in scorings] != windows or (any(windows) and not self.causal):
            raise NotImplementedError("only its masks know its windows")

    def recompute_activations(self) -> bool:
        """Turn gradient checkpointing on, even during a run. False if it is on already, or the model has none."""
        model = self.transformer
        if self.recomputes or not model.supports_gradient_checkpointing:
            return False
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})  # the re-entrant kind gives no gradient to adapters above frozen embeddings
        model.disable_input_require_grads()  # only the re-entrant kind needs that hook
        self.recomputes = True
        return True

    def tune(self, tuning: Tuning, task: str | None, heads: list[str]) -> None:
        _remove_recording_hooks(self.model)
        if tuning.train_vision and self.vision.is_multimodal:
            self.vision.bring_tower_in()
            turn_dropout_off(self.model)
        self.model = tuning.apply(self.model, self.source, self.role, task, heads)
        if self.vision.is_trained:
            self.vision.freeze_unread_layers()
        if tuning.grad_checkpoint and not self.recompute_activations():
            raise UserError(f"{self.source.label} does not support --grad_checkpoint. Leave it out.")


def may_share_prefixes(source: Source) -> bool:
    """As far as the config tells, without a trial."""
    is_replaceable = source.family.packs is not False and not _other_layers(source.config.get_text_config())
    return is_replaceable and not source.is_encoder


def _other_layers(config: PreTrainedConfig) -> str | None:
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := sorted(kinds - {*_ATTENTION, RECURRENT_LAYERS.get(config.model_type)}):
        return f"it has {others[0]} layers"
    return "it attends in chunks" if getattr(config, "attention_chunk_size", None) else None


def _remove_recording_hooks(model: nn.Module) -> None:
    """A trial that records router logits leaves hooks that cannot be pickled. transformers puts them back on need."""
    for module in model.modules():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if hook.__module__ == "transformers.utils.output_capturing":
                del module._forward_hooks[key]


def disagreement(both_routes: Callable[[], tuple[Tensor, Tensor]]) -> str | None:
    """Why a fast route cannot be trusted for a model that coati does not know, or None if it can."""
    try:
        with only_looking(), without_gpu_kernels():
            plain, fast = both_routes()
        agree = (plain - fast).abs().max() <= 1e-4 * plain.abs().max()
    except Exception as error:
        return brief(error)
    return None if agree else "the fast route gave other numbers"


@cache
def announce_plain_route(model_type: str, route: str, reason: str) -> None:
    log.info("%s takes the plain route, with %s: %s.", model_type, route, reason)


def turn_dropout_off(model: PreTrainedModel) -> None:
    """Eval mode would do it too, but also turns gradient checkpointing off."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    for owner in (*model.modules(), model.config, model.config.get_text_config()):
        for name in _rates(owner):
            setattr(owner, name, 0.0)


def restore_dropout(config: PreTrainedConfig, original: PreTrainedConfig) -> None:
    """Put the rates back into a config that is about to be saved."""
    config.update(_rates(original))
    config.get_text_config().update(_rates(original.get_text_config()))


def _rates(owner: object) -> dict[str, Any]:
    return {name: rate for name, rate in vars(owner).items() if isinstance(rate, float) and _NOISE.search(name)}


def fuse_activations(model: PreTrainedModel) -> None:
    """transformers spells these GELUs out in eight passes over memory; torch has the same formula as one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in _TANH_GELUS:
                setattr(parent, name, nn.GELU(approximate="tanh"))
