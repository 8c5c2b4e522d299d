"""Tiny random models that read images, with processors, tokenizers and chat templates of their families' forms.

`build(name, folder)` saves one for each name in SEEING. `plain_inputs` gives what transformers itself makes of a text
and pictures, and `row_tokens` the same tokens as coati holds them.
"""

import copy
import importlib
import json
import sys
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from coati.embedded.tokenizer import built_in_tokenizer
from coati.images import ImageToken
from coati.models import features
from tests.support.families import GEMMA, HEADS, PLAIN, QWEN3_5
from tests.support.runs import write_rows

TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 16, "patch_size": 4, "attention_dropout": 0.5}
QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 4}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
LLAMA = HEADS | {"model_type": "llama"}


def _template(turn, image, reply, start=""):
    """`turn` has ROLE and CONTENT in it. A message's content is a text, or a list of texts and images."""
    content = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %}"
    )
    body = turn.replace("ROLE", "message.role").replace("CONTENT", content)
    ending = f"{{% if add_generation_prompt %}}{reply}{{% endif %}}"
    return f"{start}{{% for message in messages %}}{body}{{% endfor %}}{ending}"


QWEN = {
    "tokens": ["<|im_start|>", "<|im_end|>"],
    "ids": {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    },
    "end": "<|im_end|>",
    "template": _template(
        "<|im_start|>{{ ROLE + '\\n' }}CONTENT<|im_end|>{{ '\\n' }}",
        "<|vision_start|><|image_pad|><|vision_end|>",
        "<|im_start|>{{ 'assistant\\n' }}",
    ),
    "pixels": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 256, "longest_edge": 1600},
    },
}
SMOLVLM = {
    "tokens": [
        *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    ],
    "ids": {"image_token_id": "<image>"},
    "end": "<end_of_utterance>",
    "template": _template(
        "{{ ROLE | capitalize }}: CONTENT<end_of_utterance>{{ '\\n' }}", "<image>", "Assistant:", "{{ bos_token }}"
    ),
    "config": {"text_config": LLAMA, "vision_config": PATCHES, "scale_factor": 2, "pad_token_id": 1},
    "pixels": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "settings": {"image_seq_len": 4},
}
LLAVA = {
    "ids": {"image_token_index": "<image>"},
    "template": _template(
        "{{ ROLE | upper }}: CONTENT{{ eos_token if ROLE == 'assistant' else ' ' }}",
        "<image>{{ '\\n' }}",
        "ASSISTANT:",
        "{{ bos_token }}",
    ),
    "config": {"text_config": LLAMA, "vision_config": PATCHES | {"model_type": "clip_vision_model"}},
    "pixels": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 16},
    "settings": {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
}
# By model type.
SEEING = {
    "qwen3_5": QWEN
    | {
        "processor": "Qwen3VLProcessor",
        "config": {"text_config": QWEN3_5, "vision_config": QWEN_TOWER | {"num_position_embeddings": 16}},
    },
    "qwen2_5_vl": QWEN
    | {
        "processor": "Qwen2_5_VLProcessor",
        "config": {
            "text_config": PLAIN | SECTIONS,
            "vision_config": QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        },
    },
    "gemma3": {
        "processor": "Gemma3Processor",
        "tokens": ["<start_of_turn>", "<end_of_turn>"],
        "ids": {
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        "roles": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        "end": "<end_of_turn>",
        "template": _template(
            "<start_of_turn>{{ ('model' if ROLE == 'assistant' else ROLE) + '\\n' }}CONTENT<end_of_turn>{{ '\\n' }}",
            "<start_of_image>",
            "<start_of_turn>{{ 'model\\n' }}",
            "{{ bos_token }}",
        ),
        "config": {"text_config": GEMMA, "vision_config": PATCHES, "mm_tokens_per_image": 4},
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        "settings": {"image_seq_length": 4},
    },
    "idefics3": SMOLVLM
    | {
        "processor": "Idefics3Processor",
        "pixels": SMOLVLM["pixels"] | {"image_processor_type": "Idefics3ImageProcessor"},
    },
    "smolvlm": SMOLVLM
    | {
        "processor": "SmolVLMProcessor",
        "pixels": SMOLVLM["pixels"] | {"image_processor_type": "SmolVLMImageProcessor"},
    },
    "llava": LLAVA | {"processor": "LlavaProcessor"},
    "mistral3": {
        "processor": "PixtralProcessor",
        "tokens": ["[INST]", "[/INST]", "[IMG_BREAK]", "[IMG_END]"],
        "ids": {"image_token_index": "[IMG]"},
        "template": _template(
            "{% if ROLE == 'assistant' %}CONTENT{{ eos_token }}{% else %}[INST]CONTENT[/INST]{% endif %}",
            "[IMG]",
            "",
            "{{ bos_token }}",
        ),
        "config": {
            "text_config": HEADS | {"model_type": "mistral", "sliding_window": None},
            "vision_config": PATCHES | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        },
        "pixels": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        "settings": {"patch_size": 4, "spatial_merge_size": 2},
    },
}
# Families that coati does not know. The first reads images as the known ones do. The second adds them to later layers.
UNKNOWN = {
    "llava_next": LLAVA
    | {
        "processor": "LlavaNextProcessor",
        "config": LLAVA["config"] | {"image_grid_pinpoints": [[16, 32], [32, 16]]},
        "pixels": LLAVA["pixels"]
        | {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": [[16, 32], [32, 16]]},
    },
    "qwen3_vl": QWEN
    | {
        "processor": "Qwen3VLProcessor",
        "config": {
            "text_config": PLAIN | SECTIONS | {"head_dim": 8},
            "vision_config": QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        },
    },
}


def build(name, folder, seed=0, **pixels):
    """Save the model in fp32. `pixels` change its image processor's settings."""
    family, tokenizer = copy.deepcopy((SEEING | UNKNOWN)[name]), built_in_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [*family.get("tokens", ()), *family["ids"].values()]})
    tokenizer.chat_template = family["template"]
    tokenizer.save_pretrained(folder)
    _update(folder / "tokenizer_config.json", family.get("roles", {}))
    _update(folder / "preprocessor_config.json", family["pixels"] | pixels)
    _update(folder / "processor_config.json", family.get("settings", {}) | {"processor_class": family["processor"]})

    settings = family["config"] | {key: tokenizer.convert_tokens_to_ids(token) for key, token in family["ids"].items()}
    settings["text_config"] = settings["text_config"] | {"vocab_size": len(tokenizer) + 3}
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **settings))
    text_weights = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for weight in model.parameters():
        if weight not in text_weights and weight.dim() > 1:  # the defaults are so small that all images look alike
            torch.nn.init.normal_(weight, std=0.15)
    model.generation_config.eos_token_id = sorted({2, tokenizer.convert_tokens_to_ids(family.get("end", "</s>"))})
    model.save_pretrained(folder)
    return folder


def _update(file, changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def picture(seed, width=24, height=16):
    """Random colours, as a PIL image."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def plain_model(folder, kind=AutoModelForImageTextToText):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")), report
    return model.eval()


def plain_processor(folder):
    """The family's whole processor in transformers, without the parts for video, which need other packages."""
    settings = transformers.ProcessorMixin.get_processor_dict(folder)[0]
    kind = _processor_class(settings.pop("processor_class"))
    parts = {"image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil")}
    parts |= {"tokenizer": AutoTokenizer.from_pretrained(folder)}
    if "video_processor" in kind.get_attributes():
        parts["video_processor"] = None
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch.object(sys.modules[kind.__module__], "num2words", str, create=True),
    ):
        return kind(**settings | parts)


def _processor_class(name):
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    # Its module takes one function from a module that imports torchvision. The module for Pillow has the same one.
    package, stand_in = "transformers.models.pixtral", ModuleType("image_processing_pixtral")
    for_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    stand_in.get_resize_output_image_size = for_pillow.get_resize_output_image_size
    sys.modules.setdefault(f"{package}.image_processing_pixtral", stand_in)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def plain_inputs(processor, text, pictures=()):
    """The arguments of the model's own forward, for one text with a marker for each picture."""
    images = {"images": [list(pictures)]} if pictures else {}
    return dict(processor(text=[text], **images, add_special_tokens=False, return_tensors="pt"))


def row_tokens(source, text, images=()):
    """The tokens of a text with a marker for each `Image`, with `ImageToken`s at the places of the features."""
    processor, (first, *pieces) = source.processor, text.split(source.processor.marker)
    text = first + "".join(processor.text(image) + piece for image, piece in zip(images, pieces, strict=True))
    places = (ImageToken(processor.token, image, index) for image in images for index in range(processor.count(image)))
    tokens = source.tokenizer(text, add_special_tokens=False)["input_ids"]
    return [next(places) if token == processor.token else token for token in tokens]


@contextmanager
def counting_encodings():
    """Gives a list that gets an entry each time that any tower of the known families runs."""
    calls = []

    def note(module, _):
        if type(module).__name__.endswith(("VisionModel", "VisionTransformer", "VisionTransformerPretrainedModel")):
            calls.append(module)

    features._shared.clear()  # the models of earlier tests may still hold their caches
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield calls


def write_image_rows(folder, count=6):
    """Files of rows for each method, by its command. Rows have one image, none, or two, and some share their text."""
    asked = []
    for number in range(count):
        files = [f"{number}-{index}.png" for index in range((1, 1, 0, 2)[number % 4])]
        for index, file in enumerate(files):
            picture(10 * number + index, 16 + 8 * number, 24).save(folder / file)
        question = {"type": "text", "text": "How can I reset my password?" if number < 2 else f"What is {number}?"}
        content = [*({"type": "image"} for _ in files), question]
        asked.append({"prompt": [{"role": "user", "content": content}], "images": files})
    answers = [[{"role": "assistant", "content": f"Your order is number {number}."}] for number in range(count + 1)]
    rows = {
        "sft": [row | {"completion": answers[n]} for n, row in enumerate(asked)],
        "dpo": [row | {"chosen": answers[n], "rejected": answers[n + 1]} for n, row in enumerate(asked)],
        "kto": [row | {"completion": answers[n], "label": n % 2 == 0} for n, row in enumerate(asked)],
        "grpo": asked,
    }
    files = {command: write_rows(folder / f"{command}.jsonl", lines) for command, lines in rows.items()}
    return files | {"reward": files["dpo"], "ppo": files["grpo"], "distill": files["grpo"]}
