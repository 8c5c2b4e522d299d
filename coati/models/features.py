"""An image's features: what a model's tower and projector make of it, to stand in place of its tokens' embeddings."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel

from coati.deferred import load
from coati.errors import UserError
from coati.images import Image
from coati.images.processor import Processor
from coati.models import fingerprints
from coati.models.towers import towers_alone

MOST_CACHED_IMAGES = 1000
MOST_CACHED_BYTES = 2**31  # in host memory


def encode(base: PreTrainedModel, inputs: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """The features [N, H] of all the images in a processor's `inputs`, end to end. `base` has its towers in place."""
    accepted = inspect.signature(base.get_image_features).parameters
    arguments = {name: value.to(device) for name, value in inputs.items() if name in accepted}
    features: Any = base.get_image_features(**arguments, return_dict=True).pooler_output
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def check_count(features: Tensor, places: int) -> None:
    if len(features) != places:
        raise UserError(
            f"The model's tower gives {len(features)} features where its processor leaves {places} places. "
            "Check that the processor's files belong to this model."
        )


class FeatureCache:
    """The features that one tower has given most recently. The tower's weights must stay as they are.

    Each image is encoded alone, so that its features are the same to the last bit whatever else a batch holds.
    """

    def __init__(self, base: PreTrainedModel, processor: Processor, device: torch.device) -> None:
        self.base, self.processor, self.device = base, processor, device
        self._features: OrderedDict[str, Tensor] = OrderedDict()  # by digest, so that no image's bytes are kept alive
        self._bytes = 0

    @torch.no_grad()
    def __call__(self, image: Image) -> Tensor:
        """[N, H], on the CPU."""
        if (features := self._features.get(image.digest)) is not None:
            self._features.move_to_end(image.digest)
            return features
        features = encode(self.base, self.processor.inputs([image.open()]), self.device).cpu()
        check_count(features, self.processor.count(image))
        self._features[image.digest] = features
        self._bytes += features.nbytes
        while len(self._features) > MOST_CACHED_IMAGES or self._bytes > MOST_CACHED_BYTES:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
        return features


_shared: WeakValueDictionary[tuple[object, ...], FeatureCache] = WeakValueDictionary()


def frozen_features(
    model: PreTrainedModel, processor: Processor, device: torch.device, dtype: torch.dtype
) -> FeatureCache:
    """The cache for the towers of a newly loaded `model`, which is used up.

    All models of this process that have the same towers and processor get the same cache, and so hold one tower.
    """
    base = towers_alone(model).requires_grad_(False).eval()
    load(base.parameters(), "cpu", dtype)
    shape = {name: value for name, value in base.config.to_dict().items() if name.startswith("vision_")}
    key = fingerprints.of_tensors(dict(base.named_parameters())), repr(shape), processor.identity, device, dtype
    if (cache := _shared.get(key)) is None:
        cache = _shared[key] = FeatureCache(base.to(device), processor, device)
    return cache
