"""A model's own image processor, on Pillow alone: the text that stands for an image, and its tower's inputs."""

import itertools
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import AutoImageProcessor, PreTrainedConfig, PreTrainedTokenizerBase

from coati.images.image import Image
from coati.images.tokens import ImageToken

if TYPE_CHECKING:
    import PIL.Image

log = logging.getLogger(__name__)

SETTINGS_FILE, IMAGE_SETTINGS_FILE = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (SETTINGS_FILE, IMAGE_SETTINGS_FILE, "video_preprocessor_config.json")

Settings = dict[str, Any]


class Processor(ABC):
    """What a family does with an image. A subclass says which text stands for one, from its size alone.

    The chat template writes `marker` for an image, and `text(image)` replaces that before the whole is tokenized.
    Each `token` in it is a place for one of the image's features.
    """

    def __init__(
        self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_pixels: int | None = None
    ) -> None:
        self.folder, self.config, self.tokenizer = folder, config, tokenizer
        self.token: int = config.image_token_id
        self.spelling: str = tokenizer.convert_ids_to_tokens(self.token)
        self.settings = read_settings(folder / SETTINGS_FILE)
        self.pixels = AutoImageProcessor.from_pretrained(folder, config=config, backend="pil", trust_remote_code=False)
        self.changed: Settings = {}  # the image processor's settings that --max_image_pixels has set
        if max_pixels is not None:
            self.changed = self.limit(max_pixels)
            self.pixels = type(self.pixels).from_dict(self.pixels.to_dict() | self.changed)

    @property
    def marker(self) -> str:
        return self.spelling

    @property
    def identity(self) -> str:
        """All that decides an image's text and pixels."""
        settings = {name: value for name, value in self.settings.items() if not isinstance(value, dict)}
        return json.dumps([type(self).__name__, self.token, settings, self.pixels.to_dict()], sort_keys=True)

    def text(self, image: Image) -> str:
        """What replaces the marker. The image is not decoded."""
        return _text_for_size(self, *image.size)

    def count(self, image: Image) -> int:
        """How many features the tower gives for it."""
        return self.text(image).count(self.spelling)

    def tokens(self, image: Image) -> list[int]:
        """The tokens of `text`, without the white space around it, which may merge with its neighbours."""
        places = (ImageToken(self.token, image, index) for index in itertools.count())
        tokens = self.tokenizer(self.text(image).strip(), add_special_tokens=False)["input_ids"]
        return [next(places) if token == self.token else token for token in tokens]

    @abstractmethod
    def text_for_size(self, width: int, height: int) -> str:
        """The text for any image of this size."""

    def inputs(self, pictures: Sequence["PIL.Image.Image"], **options: Any) -> dict[str, Tensor]:
        """The arguments of the model's `get_image_features`, for these pictures together."""
        return dict(self.pixels(list(pictures), return_tensors="pt", **options))

    def blank_inputs(self) -> dict[str, Tensor]:
        """The same for a small white picture."""
        return self.inputs([blank(64, 64)])

    def limit(self, max_pixels: int) -> Settings:
        """The changes to the image processor's settings that scale images down to at most so many pixels."""
        log.warning("--max_image_pixels has no effect on a %s model, whose size stays.", self.config.model_type)
        return {}

    def save_changes(self, folder: Path) -> None:
        """Write what `limit` has changed into the copies of the processor's files in `folder`."""
        settings = dict(self.settings)
        if "image_processor" in settings:
            settings["image_processor"] = settings["image_processor"] | self.changed
        if settings:
            _write(folder / SETTINGS_FILE, settings)
        if image_settings := read_settings(folder / IMAGE_SETTINGS_FILE):
            _write(folder / IMAGE_SETTINGS_FILE, image_settings | self.changed)


@lru_cache(maxsize=256)
def _text_for_size(processor: Processor, width: int, height: int) -> str:
    return processor.text_for_size(width, height)


def blank(width: int, height: int) -> "PIL.Image.Image":
    import PIL.Image

    return PIL.Image.new("RGB", (width, height), "white")


def read_settings(file: Path) -> Settings:
    return json.loads(file.read_text("utf-8")) if file.is_file() else {}


def _write(file: Path, settings: Settings) -> None:
    file.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", "utf-8")
