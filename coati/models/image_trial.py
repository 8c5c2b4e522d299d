"""A family that coati does not know must show that it reads images as the known ones do."""

import inspect

import numpy as np
import torch
from torch import Tensor

from coati.errors import UserError
from coati.images import Image, ImageToken
from coati.images.processor import Processor
from coati.models.network import disagreement
from coati.models.source import Source
from coati.models.vision import KNOWN_FAMILIES, Vision


def checked_processor(source: Source) -> Processor:
    """The model's processor, once it is sure that coati gives the model's own numbers for a text with images."""
    processor, family = source.processor, source.config.model_type
    if family not in KNOWN_FAMILIES and (obstacle := disagreement(lambda: _both_routes(source))):
        raise UserError(
            f"coati cannot give images to {source.label}, a {family} model. In a trial against its own forward, "
            f"{obstacle}. Train it on text alone, or choose one of {', '.join(KNOWN_FAMILIES)}."
        )
    return processor


def _both_routes(source: Source) -> tuple[Tensor, Tensor]:
    """The hidden states of a text with two images: from the model's own forward, and as coati computes them."""
    import PIL.Image

    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)
    pictures = [PIL.Image.fromarray(noise), PIL.Image.fromarray(noise[:, :32])]
    processor, words = source.processor, source.tokenizer("and this", add_special_tokens=False)["input_ids"]
    row = words + [token for picture in pictures for token in processor.tokens(Image.of(picture)) + words]
    tokens, is_image = torch.tensor([row]), torch.tensor([[isinstance(token, ImageToken) for token in row]]).long()

    vision = Vision(source.load().eval(), source)
    vision.bring_tower_in()
    accepted = inspect.signature(vision.base.forward).parameters
    types = {name: is_image for name in ("token_type_ids", "mm_token_type_ids") if name in accepted}
    wanted = vision.base.eval()(input_ids=tokens, **processor.inputs(pictures), **types).last_hidden_state
    with vision.right_padded([row], torch.ones_like(tokens)) as inputs:
        return wanted, vision.base.get_decoder()(input_ids=tokens, **inputs).last_hidden_state
