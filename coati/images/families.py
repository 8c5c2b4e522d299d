"""How each family spells an image.

The whole processors of transformers cannot serve the known families: those of Qwen, SmolVLM and Mistral 3 need
torchvision, and all must resize an image to say how many tokens it has.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from transformers import AutoProcessor, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from coati.images.processor import IMAGE_SETTINGS_FILE, SETTINGS_FILE, Processor, Settings, blank, read_settings

if TYPE_CHECKING:
    import PIL.Image


class QwenProcessor(Processor):
    """An image keeps its shape, and has a token for each square of patches."""

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of an image's tokens."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = self.pixels.patch_size * self.pixels.merge_size, self.pixels.size
        height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        return height // side, width // side

    def text_for_size(self, width: int, height: int) -> str:
        return self.spelling * math.prod(self.grid(width, height))

    def limit(self, max_pixels: int) -> Settings:
        least = min(self.pixels.size["shortest_edge"], max_pixels)  # despite their names, both count pixels
        size = {"shortest_edge": least, "longest_edge": max_pixels}
        return {"size": size, "min_pixels": least, "max_pixels": max_pixels}  # older files have the last two


class GemmaProcessor(Processor):
    """Every image has the same number of tokens, between an opening and a closing one."""

    @property
    def marker(self) -> str:
        return self.tokenizer.convert_ids_to_tokens(self.config.boi_token_id)

    def text_for_size(self, width: int, height: int) -> str:
        closing = self.tokenizer.convert_ids_to_tokens(self.config.eoi_token_id)
        return f"\n\n{self.marker}{self.spelling * self.config.mm_tokens_per_image}{closing}\n\n"

    def inputs(self, pictures: Sequence["PIL.Image.Image"], **options: Any) -> dict[str, Tensor]:
        return {"pixel_values": super().inputs(pictures, do_pan_and_scan=False)["pixel_values"]}


class TilingProcessor(Processor):
    """SmolVLM and Idefics 3 cut an image into tiles, row by row, and add the whole image as a last tile."""

    def text_for_size(self, width: int, height: int) -> str:
        _, rows, columns = self.pixels.get_number_of_image_patches(height, width, {})
        edge, tile = "<fake_token_around_image>", self.spelling * self._tile_tokens
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if lines else "") + f"{edge}<global-img>{tile}{edge}"

    def inputs(self, pictures: Sequence["PIL.Image.Image"], **options: Any) -> dict[str, Tensor]:
        return super().inputs(pictures, return_row_col_info=False, **options)

    def blank_inputs(self) -> dict[str, Tensor]:
        return self.inputs([blank(64, 64)], do_image_splitting=False)  # or it would be scaled up to many tiles

    def limit(self, max_pixels: int) -> Settings:
        """Fewer tiles. Below one, the tile itself shrinks, and has fewer tokens."""
        tile, side = self.pixels.max_image_size["longest_edge"], math.isqrt(max_pixels)
        tile = min(tile, _whole_multiple(side, self._token_side))
        self.settings["image_seq_len"] = (tile // self._token_side) ** 2
        longest = min(self.pixels.size["longest_edge"], _whole_multiple(side, tile))
        return {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}}

    @property
    def _token_side(self) -> int:
        return self.config.vision_config.patch_size * self.config.scale_factor

    @property
    def _tile_tokens(self) -> int:
        return (self.pixels.max_image_size["longest_edge"] // self._token_side) ** 2


class LlavaProcessor(Processor):
    """Every image is cropped to one size. It has a token for each patch, and perhaps one for the class."""

    def text_for_size(self, width: int, height: int) -> str:
        vision = self.config.vision_config
        has_class = vision.model_type.startswith(("clip", "dinov2"))
        drops_first = self.config.vision_feature_select_strategy == "default"
        extra = self.settings.get("num_additional_image_tokens", has_class) - drops_first
        return self.spelling * ((vision.image_size // vision.patch_size) ** 2 + extra)


class PixtralProcessor(Processor):
    """In Mistral 3 an image keeps its shape, and a token closes each of its rows."""

    def text_for_size(self, width: int, height: int) -> str:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        like = np.broadcast_to(0, (3, height, width))
        height, width = get_resize_output_image_size(like, self.pixels.size["longest_edge"], self._token_side)
        rows = [self.spelling * (width // self._token_side)] * (height // self._token_side)
        row_break = self.settings.get("image_break_token", "[IMG_BREAK]")
        return row_break.join(rows) + self.settings.get("image_end_token", "[IMG_END]")

    def inputs(self, pictures: Sequence["PIL.Image.Image"], **options: Any) -> dict[str, Tensor]:
        return super().inputs(pictures, patch_size=self._token_side)

    def limit(self, max_pixels: int) -> Settings:
        return {"size": {"longest_edge": _whole_multiple(math.isqrt(max_pixels), self._token_side)}}

    @property
    def _token_side(self) -> int:
        return self.config.vision_config.patch_size * getattr(self.config, "spatial_merge_size", 1)


class OtherProcessor(Processor):
    """Any other family goes through its whole processor, which resizes a blank image to spell one."""

    @cached_property
    def whole(self) -> Any:
        tokenizer = copy.deepcopy(self.tokenizer)  # some processors add tokens to it
        return AutoProcessor.from_pretrained(
            self.folder, tokenizer=tokenizer, image_processor=self.pixels, trust_remote_code=False
        )

    @property
    def marker(self) -> str:
        return self.whole.image_token

    def text_for_size(self, width: int, height: int) -> str:
        tokens = self.encoded(self.marker, [blank(width, height)])["input_ids"][0]
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def inputs(self, pictures: Sequence["PIL.Image.Image"], **options: Any) -> dict[str, Tensor]:
        encoded = self.encoded(self.marker * len(pictures), pictures)
        return {name: value for name, value in encoded.items() if name not in _ABOUT_TEXT}

    def encoded(self, text: str, pictures: Sequence["PIL.Image.Image"]) -> dict[str, Tensor]:
        """The arguments of the model's own forward."""
        return dict(self.whole(text=[text], images=[list(pictures)], add_special_tokens=False, return_tensors="pt"))


_ABOUT_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_BY_CLASS: dict[str, type[Processor]] = {
    **dict.fromkeys(("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"), QwenProcessor),
    **dict.fromkeys(("Idefics3Processor", "SmolVLMProcessor"), TilingProcessor),
    "Gemma3Processor": GemmaProcessor,
    "LlavaProcessor": LlavaProcessor,
    "PixtralProcessor": PixtralProcessor,
}


def open_processor(
    folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_pixels: int | None = None
) -> Processor:
    """The processor whose files are in `folder`."""
    named = (read_settings(folder / file).get("processor_class") for file in (SETTINGS_FILE, IMAGE_SETTINGS_FILE))
    name = next(filter(None, named), PROCESSOR_MAPPING_NAMES.get(config.model_type, ""))
    return _BY_CLASS.get(name, OtherProcessor)(folder, config, tokenizer, max_pixels)


def _whole_multiple(length: int, unit: int) -> int:
    """`length`, rounded down to a multiple of `unit`, but not to nothing."""
    return max(1, length // unit) * unit
