"""A random SmolVLM with its processor and chat template, and pictures of noise that fill one of its tiles."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import PretrainedConfig

from coati.errors import UserError
from coati.images.processor import IMAGE_SETTINGS_FILE
from coati.models import Source
from coati.tools.bench.workload import SPECIAL_WORDS, numerals

if TYPE_CHECKING:
    import PIL.Image

PROCESSOR = Path(__file__).with_name("smolvlm")
SIDE = 512  # pixels
WORDS = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<user>", "<assistant>")
FIRST_NUMERAL = len(SPECIAL_WORDS) + len(WORDS)
ADDED_TOKENS = 70  # the image's 64, the three around them, and the template's three

TEMPLATE = """
{%- for message in messages %}<{{ message.role }}> {{ '' }}
    {%- if message.content is string %}{{ message.content }}
    {%- else %}{% for part in message.content %}{{ part.text or '<image>' * (part.type == 'image') }}{% endfor %}
    {%- endif %} </s> {{ '' }}
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}"""


class SeeingSource(Source):
    @staticmethod
    def of_shape(label: str, shape: PretrainedConfig, seed: int) -> "SeeingSource":
        if shape.model_type != "idefics3":
            raise UserError(f"{label} reads no images. Choose tiny-smolvlm or smolvlm-256m.")
        tokenizer = numerals(shape.get_text_config().vocab_size, WORDS)
        tokenizer.add_tokens(list(WORDS), special_tokens=True)
        tokenizer.chat_template, shape.image_token_id = TEMPLATE, tokenizer.convert_tokens_to_ids("<image>")
        return SeeingSource(label, shape, tokenizer, seed)

    def processor_files(self) -> list[Path]:
        return [PROCESSOR / IMAGE_SETTINGS_FILE]


def tower_flops(shape: PretrainedConfig) -> float:
    """The matrix products of the tower's blocks for one image."""
    tower = shape.vision_config
    patches, width = (SIDE // tower.patch_size) ** 2, tower.hidden_size
    return tower.num_hidden_layers * patches * width * (8 * width + 4 * tower.intermediate_size + 4 * patches)


def image_row(text: str, seed: int) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": text}], "image": _noise(seed)}


def _noise(seed: int) -> "PIL.Image.Image":
    import PIL.Image

    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8))
