"""How a network reads the images among its tokens: their features, their positions, and who sees whom."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from coati.errors import UserError
from coati.images import Image, ImageToken, image_spans, image_tokens
from coati.images.families import QwenProcessor
from coati.models.features import FeatureCache, check_count, encode, frozen_features
from coati.models.source import Source
from coati.models.towers import is_wrapper, restore_towers, towers, unread_layers
from coati.prefixes import take

KNOWN_FAMILIES = ("qwen3_5", "qwen2_5_vl", "gemma3", "idefics3", "smolvlm", "llava", "mistral3")


class Vision:
    """The part of a network that deals with `ImageToken`s. For tokens without any, it does nothing.

    A frozen tower lies outside the network's parameters, and is loaded when the first image is met. A trained one is
    a part of the network. Each pass then calls it exactly once, so that all ranks make the same collectives.
    """

    def __init__(self, model: PreTrainedModel, source: Source) -> None:
        self.base, self.source = model.base_model, source
        self.is_multimodal = is_wrapper(model.config)
        self.is_two_way = model.config.model_type == "gemma3"  # the tokens of an image see each other
        self.is_trained = False
        self._caches: dict[tuple[torch.device, torch.dtype], FeatureCache] = {}  # of the frozen tower
        self._held: FeatureCache | None = None  # of the trained tower, while the network decodes

    def bring_tower_in(self) -> None:
        """Make the tower and its projector a part of the network, to be trained with it."""
        restore_towers(self.base)
        self.is_trained = True

    def freeze_unread_layers(self) -> None:
        """Some engines need a gradient for every trained weight, and would decay a weight that gets none."""
        for layer in unread_layers(self.base):
            layer.requires_grad_(False).register_forward_pre_hook(_in_own_precision)
        if not any(weight.requires_grad for weight in self.tower_weights()):
            raise UserError(
                f"--train_vision is on, but the adapter has no layer in the tower of {self.source.label}. "
                "Start a new adapter whose targets include the tower's layers, or leave --train_vision out."
            )

    def check_places(self, rows: Sequence[Sequence[int]]) -> None:
        """Refuse rows that another model's processor has made, if it gives an image more or fewer tokens."""
        for row in rows:
            places = {token.image: token.index + 1 for _, token in image_tokens(row)}
            for image, count in places.items():
                if count != (wanted := self.source.processor.count(image)):
                    raise UserError(
                        f"{image.origin} has {count} tokens, but {self.source.label} reads it as {wanted}. "
                        "Choose models whose processors give images one size, or set that with --max_image_pixels."
                    )

    @contextmanager
    def placing(self, tokens: Sequence[int], device: torch.device) -> Iterator[None]:
        """Inside the block, the input embeddings give the images' features at their places.

        `tokens` are all those of the one forward pass in the block, row after row, with any padding.
        A hook does it, so that a pass calls the same modules in the same order with and without images.
        """
        found = image_tokens(tokens) if self.is_multimodal else []
        if not found and not self._calls_tower_always:
            yield
            return
        images = list(dict.fromkeys(token.image for _, token in found))
        features = self._features(images, device)
        starts = dict(zip(images, accumulate(map(self.source.processor.count, images), initial=0), strict=False))
        rows = [starts[token.image] + token.index for _, token in found]
        places, rows = torch.tensor([[place for place, _ in found], rows], dtype=torch.long, device=device)

        def put(_: object, __: object, embeddings: Tensor) -> Tensor:
            placed = embeddings.flatten(0, -2).index_put((places,), take(features, rows).to(embeddings.dtype))
            return placed.view_as(embeddings)

        with self.base.get_input_embeddings().register_forward_hook(put):
            yield

    @contextmanager
    def right_padded(self, rows: Sequence[list[int]], mask: Tensor) -> Iterator[dict[str, Tensor]]:
        """`placing` for whole rows that are padded on the right. It gives their `padded_inputs`."""
        self.check_places(rows)
        with self.placing([token for row in rows for token in row + [0] * (mask.shape[1] - len(row))], mask.device):
            yield self.padded_inputs(rows, mask)

    def positions(self, row: Sequence[int]) -> Tensor | None:
        """Qwen's positions [3, L] in time, height and width, on the CPU. None if they simply count the tokens.

        An image takes up as many positions as its longer side has tokens.
        """
        spans = list(image_spans(row)) if self.is_multimodal else []
        if not spans or not isinstance(processor := self.source.processor, QwenProcessor):
            return None
        positions = torch.arange(len(row)).repeat(3, 1)
        for image, span in spans:
            (rows, columns), index = processor.grid(*image.size), torch.arange(len(span))
            offsets = torch.stack([0 * index, index // columns, index % columns])
            positions[:, span.start : span.stop] = positions[0, span.start] + offsets
            positions[:, span.stop :] -= len(span) - max(rows, columns)
        return positions

    def positions_of_rows(self, rows: Sequence[Sequence[int]], starts: Sequence[int] = ()) -> Tensor | None:
        """The same for rows laid end to end, each from its place in `starts` on: [3, T]."""
        spatial = [self.positions(row) for row in rows]
        if all(positions is None for positions in spatial):
            return None
        parts = [
            (torch.arange(len(row)).expand(3, -1) if positions is None else positions)[:, start:]
            for row, positions, start in zip(rows, spatial, starts or [0] * len(rows), strict=True)
        ]
        return torch.cat(parts, 1)

    def padded_inputs(self, rows: Sequence[Sequence[int]], mask: Tensor) -> dict[str, Tensor]:
        """What the model's own forward needs to know of the images in rows that are padded as `mask` [B, L] says."""
        inputs, zeros = {}, torch.zeros_like(mask, dtype=torch.long)
        if (positions := self.positions_of_rows(rows)) is not None:
            inputs["position_ids"] = zeros.expand(3, -1, -1).masked_scatter(mask.bool(), positions.to(mask.device))
        if any(self.two_way_spans(row) for row in rows):
            is_image = zeros.new_tensor([isinstance(token, ImageToken) for row in rows for token in row])
            inputs["token_type_ids"] = zeros.masked_scatter(mask.bool(), is_image)
        return inputs

    def two_way_spans(self, row: Sequence[int]) -> list[range]:
        """The stretches of a row in which each token also sees the later ones."""
        return [span for _, span in image_spans(row)] if self.is_two_way else []

    @contextmanager
    def decoding(self, device: torch.device, whole: "Vision | None" = None) -> Iterator[None]:
        """No weight changes inside the block, so even a trained tower encodes an image only once.

        If this network's weights are sharded, the tower of a `whole` twin does the work.
        """
        if self.is_trained:
            self._held = FeatureCache((whole or self).base, self.source.processor, device)
        try:
            yield
        finally:
            self._held = None

    def tower_weights(self) -> list[Tensor]:
        """Those among the network's parameters. A frozen tower has none there."""
        return [weight for tower in towers(self.base) for weight in tower.parameters()]

    @property
    def _calls_tower_always(self) -> bool:
        return self.is_trained and self._held is None

    def _features(self, images: list[Image], device: torch.device) -> Tensor:
        """[N, H]: those of all the images, end to end. For no image, a trained tower encodes a blank one."""
        processor = self.source.processor
        if not self._calls_tower_always:
            cache = self._held or self._frozen_cache(device)
            return torch.cat([cache(image) for image in images]).to(device)
        if not images:
            return encode(self.base, processor.blank_inputs(), device)
        features = encode(self.base, processor.inputs([image.open() for image in images]), device)
        check_count(features, sum(map(processor.count, images)))
        return features

    def _frozen_cache(self, device: torch.device) -> FeatureCache:
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
        if (device, dtype) not in self._caches:
            with torch.autocast(device.type, enabled=False):  # loading may merge an adapter, which is done in fp32
                self._caches[device, dtype] = frozen_features(self.source.load(), self.source.processor, device, dtype)
        return self._caches[device, dtype]


def _in_own_precision(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A frozen layer is kept in half precision, and on a CPU its norms refuse the fp32 that trained layers hand on."""
    return inputs[0].to(next(layer.parameters()).dtype), *inputs[1:]


def check_tower_can_be_trained(source: Source) -> None:
    """Of another family, coati would not know which layers of its towers get a gradient."""
    if not source.reads_images:
        raise UserError(f"--train_vision needs a multimodal model, but {source.label} reads no images. Leave it out.")
    if source.config.model_type not in KNOWN_FAMILIES:
        raise UserError(
            f"--train_vision knows the towers of {', '.join(KNOWN_FAMILIES)}, but {source.label} is a "
            f"{source.config.model_type} model. Leave it out."
        )
