"""The sizes that decide a model's memory, read off a twin that has no weights, and the bytes that a pass holds."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from coati.models import Source, Tuning
from coati.models.architectures import head_names
from coati.models.heads import KEPT_LOGITS, LogitTransform, ScalarHead, tile_width
from coati.models.towers import restore_towers, towers, towers_alone
from coati.planner.footprints import Weights
from coati.strategies.compute import Compute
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
    tower: "Shape | None" = None  # if it is among the weights, and so is trained


@dataclass(frozen=True, eq=False)
class PlannedModel:
    """One of a run's models."""

    name: str
    source: Source
    role: Literal["actor", "critic", "scorer", "tower"]
    trained: bool
    tuning: Tuning = field(default_factory=Tuning)
    _twins: dict[int, nn.Module] = field(default_factory=dict)  # by LoRA rank; advice asks for each many times
    _shapes: dict[tuple[int, str | None], Shape] = field(default_factory=dict)

    def shape(self, lora_rank: int, quantize: str | None) -> Shape:
        tuning = self.tuning_at(lora_rank)
        adapted = self.trained and tuning.adapts(self.source)
        if lora_rank not in self._twins:
            self._twins[lora_rank] = self._twin(tuning, adapted)
        if (lora_rank, quantize) not in self._shapes:
            self._shapes[lora_rank, quantize] = self._shape(self._twins[lora_rank], adapted, quantize)
        return self._shapes[lora_rank, quantize]

    def tuning_at(self, lora_rank: int) -> Tuning:
        """The model's own, at a rank that advice tries."""
        return replace(self.tuning, lora_rank=lora_rank) if self.trained else Tuning()

    def _twin(self, tuning: Tuning, adapted: bool) -> nn.Module:
        """Not an `ActorNetwork` or its like, which try their routes on real numbers when they are made."""
        whole = self.source.empty_model()
        if self.role == "tower":
            return towers_alone(whole).requires_grad_(False)
        if tuning.train_vision:
            restore_towers(whole)
        model = (whole.base_model if self.role == "critic" else whole).requires_grad_(self.trained)
        if adapted:
            heads = head_names(whole) if self.role == "scorer" else []
            with torch.device("meta"):
                tuning.apply(model, self.source, self.role, None, heads)
        if self.role == "critic":
            model.value_head = ScalarHead(whole.get_input_embeddings().embedding_dim, 1, device="meta")
        return model

    def _shape(self, twin: Any, adapted: bool, quantize: str | None) -> Shape:
        if self.role == "tower":
            return _tower_shape(twin, self.source, adapted=False)
        tower = nn.ModuleDict({str(number): part for number, part in enumerate(towers(twin))})
        config, of_tower = self.source.config.get_text_config(), set(tower.modules())
        layers = [layer for layer in blocks(twin) if layer not in of_tower] or [twin]
        head = twin.get_output_embeddings().weight if self.role == "actor" else torch.empty(0)
        return Shape(
            parameters=sum(weight.numel() for weight in twin.parameters() if not (adapted and weight.requires_grad)),
            weights=_weights(
                twin, [*layers, *blocks(tower)], packed_bytes(twin, quantize, not self.trained) if quantize else {}
            ),
            block=_block(max(layers, key=_values), config),
            layers=getattr(config, "num_hidden_layers", len(layers)),
            vocabulary=len(head),
            head=head.numel(),
            tied=self.role == "actor" and head is twin.get_input_embeddings().weight,
            capped_logits=LogitTransform.of(config).inner is not None,
            whole_attention=self.source.family.packs is False,
            adapted=adapted,
            quantized=quantize is not None,
            tower=_tower_shape(tower, self.source, adapted) if _values(tower) else None,
        )


def _tower_shape(tower: nn.Module, source: Source, adapted: bool) -> Shape:
    """A vision tower is a transformer without a vocabulary, whose tokens are an image's patches."""
    layers = list(blocks(tower)) or [tower]
    block = _block(max(layers, key=_values), source.config.vision_config)
    plain: dict[str, Any] = dict.fromkeys(("tied", "capped_logits", "whole_attention", "quantized"), False)
    weights = _weights(tower, layers, {})
    return Shape(_values(tower), weights, block, len(layers), vocabulary=0, head=0, adapted=adapted, **plain)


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


def _block(block: nn.Module, config: Any) -> Block:
    kinds = [type(part).__name__ for part in block.modules()]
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


@dataclass
class Pass:
    """The bytes that one micro-batch holds beside the weights. tests/planner holds them against real passes."""

    shape: Shape
    compute: Compute
    in_fp32: bool  # the trained weights are in fp32, and autocast rounds them
    tokens: int
    scored: int  # of them go through the output head
    length: int  # of a row

    def __post_init__(self) -> None:
        shape, self._size = self.shape, self.compute.dtype.itemsize
        self._on_gpu = self.compute.world.device.type == "cuda"
        self._rounds = self.in_fp32 and self._size < 4
        self._stream = 4 if self.in_fp32 and not shape.adapted else self._size  # the residual has the embeddings' type
        self._scores = 4 * shape.block.heads * self.length * shape.whole_attention  # of attention, for each token
        self._unpacked = 4 * shape.block.widest * shape.quantized  # one quantized matrix, while it is in use

    def scoring(self) -> float:
        """Without gradients, a block's tensors are gone before the next block starts."""
        block = self.shape.block
        inner = (3 if block.inner_kept > 1 else 2) * self._size + self.shape.adapted * (8 - self._size)
        per_token = inner * block.inner + 4 * self._stream * block.width + 2 * self._scores
        return self.tokens * per_token + self._unpacked

    def kept(self, grad_checkpoint: bool) -> float:
        """For the backward pass, when the forward pass ends."""
        shape, width = self.shape, self.shape.block.width
        block = self._stream * width * self.tokens if grad_checkpoint else self._kept_in_block * self.tokens
        return shape.layers * block + self.tokens * (self._norm + self._stream * width)

    def working(self, grad_checkpoint: bool) -> float:
        """What the backward pass through one block adds."""
        block = self.shape.block
        per_token = self._size * block.inner * (2 if block.inner_kept > 1 else 1) + 2 * self._scores
        again = self._kept_in_block * self.tokens + self.rounded() / self.shape.layers
        return self.tokens * per_token + again * grad_checkpoint + self._unpacked

    def rounded(self) -> float:
        """Autocast's copies of the trained matrices."""
        return self._size * self.shape.block.matrices * self.shape.layers if self._rounds else 0

    def logits(self, training: bool) -> float:
        shape, size, scored = self.shape, self._size, self.scored
        if not shape.vocabulary:
            return 0
        tile = scored * min(shape.vocabulary, tile_width(scored, self.compute.world.device))
        hidden = scored * shape.block.width * (size + 4 + size if training else size)
        kept = 4 * min(scored * shape.vocabulary, KEPT_LOGITS) * training
        others = min(8 * tile, 4 * scored * shape.vocabulary - kept)  # the tile at hand, and the one before
        slopes = 4 * tile * shape.capped_logits
        return kept + others + slopes + tile * size * (size < 4) + hidden

    def head_gradient(self) -> float:
        return 0 if self.shape.adapted else self._stream * self.shape.head

    def cache_per_token(self) -> int:
        return 2 * self.shape.layers * self.shape.block.keys * self._size

    @property
    def _norm(self) -> int:
        """An RMS norm keeps its input in fp32, and so does a layer norm under a GPU's autocast."""
        block = self.shape.block
        if block.rms:
            return block.width * (4 + (0 if self.shape.adapted else self._stream))
        return block.width * (4 if self._on_gpu else self._stream)

    @property
    def _kept_in_block(self) -> float:
        block, size = self.shape.block, self._size
        # Layers that read one tensor share it, unless each rounds a copy of its own.
        inputs = block.inputs if self._rounds else min(block.inputs, 2 * block.width + block.queries + block.inner)
        # The GPU's kernel takes keys and values for every head, and its output is the next layer's input.
        in_kernel = self._on_gpu and size < 4
        attention = 3 * block.queries if in_kernel else 2 * block.queries + 2 * block.keys
        if in_kernel and self._rounds and self.shape.adapted:
            attention += block.queries
        scores = self._scores * (1 + size / 4 * (size < 4))
        return block.norms * self._norm + size * (inputs + attention + block.inner_kept * block.inner) + scores
