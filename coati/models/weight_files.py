"""Read and write a model's weight files a tensor at a time. transformers and safetensors hold the whole model."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from coati.deferred import deferred, read
from coati.errors import UserError

LARGEST_FILE = 48 * 10**9  # bytes; the hub refuses files of more than 50 GB
State = Mapping[str, Tensor]


def deferred_tensors(file: Path) -> dict[str, Tensor]:
    """The tensors in a safetensors or .bin file. Those that hold floating-point numbers are not read yet."""
    reader = partial(_read_tensor, file, file.stat().st_mtime_ns)
    if file.suffix == ".bin":  # it is mapped into memory, and can run no code
        return {name: deferred_copy(tensor) for name, tensor in load_state_dict(str(file), weights_only=True).items()}
    return {
        name: deferred(partial(reader, name), like.shape, like.dtype)
        if like.is_floating_point()
        else reader(name).clone()
        for name, like in load_state_dict(str(file), map_location="meta").items()
    }


def deferred_copy(tensor: Tensor) -> Tensor:
    """A copy on the CPU, which is made when it is first used."""
    if tensor.is_floating_point():
        return deferred(lambda: tensor, tensor.shape, tensor.dtype)
    return tensor.to("cpu", copy=True)


def _read_tensor(file: Path, written_at: int, name: str) -> Tensor:
    """The file is opened for each tensor, because its pages count as the process's memory while it stays mapped."""
    if not file.exists() or file.stat().st_mtime_ns != written_at:
        raise UserError(f"{file} has changed while it was being read. Leave the model alone until the run has ended.")
    with safe_open(file, "pt") as stored:
        return stored.get_tensor(name)


def as_in_files(
    model: PreTrainedModel, state: State, device: torch.device | str, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of `state` as a file names and lays them out, made on `device` one block at a time.

    A file differs from the model in some families, where it holds each expert apart, for example.
    """
    for names in _blocks(model, state):
        block = {name: read(state[name], device, _saved_type(model, name, state[name], dtype)) for name in names}
        yield from revert_weight_conversion(model, block).items()
        del block


def save_model(model: PreTrainedModel, state: State, folder: Path, dtype: torch.dtype) -> None:
    """Do what `model.save_pretrained` does, with the tensors of `state`. Each is read once, in their order."""
    model.save_pretrained(folder, state_dict={})
    for config in filter(None, (model.config, *(getattr(model.config, name) for name in model.config.sub_configs))):
        config.dtype = dtype
    model.config.save_pretrained(folder)
    (folder / "model.safetensors").unlink(missing_ok=True)

    state = _without_repeats(model, state)
    shapes = {name: _shape_of(tensor).to(_saved_type(model, name, tensor, dtype)) for name, tensor in state.items()}
    _write(revert_weight_conversion(model, shapes), as_in_files(model, state, "cpu", dtype), folder)


def _blocks(model: PreTrainedModel, state: State) -> list[list[str]]:
    """Groups of names that can be converted by themselves. Where a conversion reaches further, there is one group."""
    groups = [list(names) for _, names in groupby(state, lambda name: re.findall(r"^.*?\.\d+\.", name))]

    def converted(names: list[str]) -> dict[str, torch.Size]:
        shapes = revert_weight_conversion(model, {name: _shape_of(state[name]) for name in names})
        return {name: tensor.shape for name, tensor in shapes.items()}

    apart = {name: shape for names in groups for name, shape in converted(names).items()}
    return groups if apart == converted(list(state)) else [list(state)]


def _without_repeats(model: PreTrainedModel, state: State) -> State:
    """Tied weights are saved once, under the name that transformers ties the others to."""
    tied = getattr(model, "all_tied_weights_keys", None) or ()
    first_names: dict[int, str] = {}
    for name in sorted(state, key=lambda name: name in tied):
        first_names.setdefault(id(state[name]), name)
    saved = set(first_names.values()) - set(model._keys_to_ignore_on_save or ())
    return {name: tensor for name, tensor in state.items() if name in saved}


def _write(shapes: State, tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    """Write each file's header first, from the `shapes`. Then each tensor goes to its place as it comes."""
    shards = split_state_dict_into_shards_factory(
        dict(shapes),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=LARGEST_FILE,
    )
    places: dict[str, tuple[BinaryIO, int]] = {}
    with ExitStack() as stack:
        for file_name, names in shards.filename_to_tensors.items():
            file: BinaryIO = stack.enter_context(open(folder / file_name, "wb"))
            header, starts = _header({name: shapes[name] for name in names})
            file.write(header)
            places |= {name: (file, len(header) + start) for name, start in starts.items()}
        for name, tensor in tensors:
            file, start = places.pop(name)
            file.seek(start)
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    assert not places, f"{min(places)} was not written"
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", "utf-8")


def _header(shapes: State) -> tuple[bytes, dict[str, int]]:
    """The first bytes of a safetensors file, and where each tensor starts after them. Wider types come first."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, tensor in sorted(shapes.items(), key=lambda item: (-item[1].itemsize, item[0])):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": (starts[name], end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, starts


@cache
def _name_of(dtype: torch.dtype) -> str:
    """What safetensors calls this type."""
    return json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"]


def _shape_of(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _saved_type(model: PreTrainedModel, name: str, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What the family keeps in fp32, such as a router's bias, is not rounded."""
    is_kept = any(part in name for part in getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    return dtype if tensor.is_floating_point() and not is_kept else tensor.dtype
