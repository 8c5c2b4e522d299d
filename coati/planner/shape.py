"""The sizes that decide a model's memory, read off a twin of it that has no weights."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from coati.models import Source, Tuning
from coati.models.architectures import head_names
from coati.models.heads import LogitTransform, ScalarHead
from coati.planner.footprints import Weights
from coati.strategies.loading import blocks
from coati.strategies.quantization import packed_bytes


@dataclass(frozen=True)
class Block:
    """Widths are values for each token."""

    width: int
    heads: int
    queries: int
    keys: int
    inner: int  # between the two halves of the MLP
    inner_kept: int  # how many tensors of that width the activation function keeps for the backward pass
    norms: int
    rms: bool  # whether they are RMS norms
    inputs: int  # the input widths of all the trained linear layers, or of all the adapted ones
    matrices: int  # values in the trained matrices
    widest: int  # values in the largest matrix


@dataclass(frozen=True)
class Shape:
    parameters: int  # without adapters
    weights: Weights
    block: Block
    layers: int
    vocabulary: int  # 0 under a head that gives one number
    head: int  # values in the output embeddings
    tied: bool  # to the input embeddings
    capped_logits: bool
    whole_attention: bool  # it makes a score for each pair of tokens
    adapted: bool
    quantized: bool


@dataclass(frozen=True, eq=False)
class PlannedModel:
    """One of a run's models."""

    name: str
    source: Source
    role: Literal["actor", "critic", "scorer"]
    trained: bool
    tuning: Tuning = field(default_factory=Tuning)
    _twins: dict[int, nn.Module] = field(default_factory=dict)  # by LoRA rank; advice asks for each many times
    _shapes: dict[tuple[int, str | None], Shape] = field(default_factory=dict)

    def shape(self, lora_rank: int, quantize: str | None) -> Shape:
        rank, tuning = lora_rank, self.tuning_at(lora_rank)
        if rank not in self._twins:
            self._twins[rank] = self._twin(tuning)
        if (rank, quantize) not in self._shapes:
            self._shapes[rank, quantize] = self._shape(
                self._twins[rank], self.trained and tuning.adapts(self.source), quantize
            )
        return self._shapes[rank, quantize]

    def tuning_at(self, lora_rank: int) -> Tuning:
        """The model's own, at a rank that advice tries."""
        return replace(self.tuning, lora_rank=lora_rank, grad_checkpoint=False) if self.trained else Tuning()

    def _twin(self, tuning: Tuning) -> nn.Module:
        """Not an `ActorNetwork` or its like, which try their routes on real numbers when they are made."""
        whole = self.source.empty_model()
        model = (whole.base_model if self.role == "critic" else whole).requires_grad_(self.trained)
        if self.trained and tuning.adapts(self.source):
            heads = head_names(whole) if self.role == "scorer" else []
            with torch.device("meta"):
                tuning.apply(model, self.source, self.role, None, heads)
        if self.role == "critic":
            model.value_head = ScalarHead(whole.get_input_embeddings().embedding_dim, 1, device="meta")
        return model

    def _shape(self, twin: Any, adapted: bool, quantize: str | None) -> Shape:
        config, layers = self.source.config.get_text_config(), list(blocks(twin)) or [twin]
        head = twin.get_output_embeddings().weight if self.role == "actor" else torch.empty(0)
        return Shape(
            parameters=sum(weight.numel() for weight in twin.parameters() if not (adapted and weight.requires_grad)),
            weights=_weights(twin, layers, packed_bytes(twin, quantize, not self.trained) if quantize else {}),
            block=_block(max(layers, key=_values), self.source),
            layers=getattr(config, "num_hidden_layers", len(layers)),
            vocabulary=len(head),
            head=head.numel(),
            tied=self.role == "actor" and head is twin.get_input_embeddings().weight,
            capped_logits=LogitTransform.of(config).inner is not None,
            whole_attention=self.source.family.packs is False,
            adapted=adapted,
            quantized=quantize is not None,
        )


def _values(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _weights(module: nn.Module, layers: list[nn.Module], packed: dict[torch.Tensor, int]) -> Weights:
    return Weights(
        tensors=tuple(weight.numel() for weight in module.parameters() if weight.requires_grad),
        frozen=sum(w.numel() for w in module.parameters() if not w.requires_grad and w not in packed),
        block=max(map(_values, layers)),
        outside=_values(module) - _values(nn.ModuleList(layers)),
        fixed_bytes=sum(packed.values()) + sum(buffer.nbytes for buffer in module.buffers()),
    )


def _block(block: nn.Module, source: Source) -> Block:
    config, kinds = source.config.get_text_config(), [type(part).__name__ for part in block.modules()]
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    linears = {name: part for name, part in block.named_modules() if isinstance(part, nn.Linear | Conv1D)}
    reads = {name: part.weight.shape[isinstance(part, nn.Linear)] for name, part in linears.items()}
    inner = max(reads.values(), default=config.hidden_size)
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * (getattr(config, "moe_intermediate_size", None) or config.intermediate_size)
    is_gated = any("gate" in name for name, _ in block.named_parameters())
    return Block(
        width=config.hidden_size,
        heads=heads,
        queries=heads * head_size,
        keys=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
        inner=inner,
        inner_kept=3 if is_gated else 1,
        norms=sum(kind.endswith("Norm") for kind in kinds),
        rms=any("RMS" in kind for kind in kinds),
        inputs=sum(reads[name] for name, part in linears.items() if part.weight.requires_grad),
        matrices=sum(weight.numel() for weight in block.parameters() if weight.requires_grad and weight.ndim > 1),
        widest=max(weight.numel() for weight in block.parameters()),
    )
