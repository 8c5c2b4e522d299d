"""Short digests of models. They sample large weights, so they are cheap, and ignore names of folders and dates."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

# A run's folder also holds logs and reports, which may change.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "base_config.json", "modeling_*.py"),
    *("*.safetensors", "pytorch_model*.bin", "adapter_model.bin"),
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json", "chat_template.*"),
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
_READ_WHOLE = 2**22
_SAMPLE = 1024


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def of_folder(folder: Path) -> str:
    files = {file for pattern in _MODEL_FILES for file in folder.glob(pattern) if file.is_file()}
    return digest(*((file.name, of_file(file)) for file in sorted(files)))


def of_file(path: Path) -> str:
    size, hashed = path.stat().st_size, hashlib.blake2b(digest_size=16)
    with path.open("rb", buffering=0) as file:
        if size <= _READ_WHOLE or path.suffix not in _WEIGHTS:
            spans = [(0, size)]
        elif path.suffix == ".safetensors":
            spans = list(_tensor_spans(file))
        else:  # samples throughout, and the end, where torch.save puts a checksum of each tensor
            spans = [(size * step // 256, _SAMPLE) for step in range(256)] + [(size - 2**20, 2**20)]
        for start, length in spans:
            file.seek(start)
            hashed.update(file.read(length))
    return digest(size, hashed.hexdigest())


def _tensor_spans(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The header, and the start, middle and end of every tensor, because training may change only one."""
    length = min(int.from_bytes(file.read(8), "little"), _READ_WHOLE * 25)  # the format's own limit
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    yield 8, length
    for tensor in header.values():
        start, end = (8 + length + offset for offset in tensor["data_offsets"])
        for place in (start, (start + end) // 2, max(start, end - _SAMPLE)):
            yield place, _SAMPLE


def of_tensors(tensors: Mapping[str, Tensor]) -> str:
    return digest(*((name, tuple(tensor.shape), _sample(tensor)) for name, tensor in sorted(tensors.items())))


def _sample(tensor: Tensor) -> bytes:
    values = tensor.reshape(-1)
    return values[:: len(values) // 256 | 1].to("cpu", torch.float32).numpy().tobytes()


def of_config(config: PreTrainedConfig) -> str:
    settings = {name: value for name, value in config.to_diff_dict().items() if name != "transformers_version"}
    return digest(json.dumps(settings, sort_keys=True, default=str))


def of_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    special = sorted((name, str(token)) for name, token in tokenizer.special_tokens_map.items())
    return digest(sorted(tokenizer.get_vocab().items()), special, tokenizer.chat_template)
