"""From what the user gave to a config, a tokenizer, and the places of the weights and of an adapter."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from peft import PeftModel
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from coati.errors import CoatiError, UserError, brief
from coati.models import fingerprints
from coati.models.adapters import Adapter
from coati.models.origins import InMemory, Stored

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Opened(NamedTuple):
    label: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    origin: Stored | InMemory
    adapter: Adapter | None
    tokenizer_print: str  # empty if the files of the model cover it


def open_stored(
    location: str | Path, tokenizer: PreTrainedTokenizerBase | None, label: str, trust_remote_code: bool
) -> Opened:
    tokenizer_print = "" if tokenizer is None else fingerprints.of_tokenizer(tokenizer)
    with explained(label):
        named = origin = Stored.find(location, label)
        adapter = Adapter.read(named, label) if named.file("adapter_config.json") else None
    if adapter and not adapter.base:
        raise UserError(f"{label} names no base. Set base_model_name_or_path in its adapter_config.json.")
    with explained(base_label := f"{label} (its base, {adapter.base})" if adapter else label):
        if adapter:
            origin = Stored.find(adapter.base, base_label)
        config = origin.read(AutoConfig, trust_remote_code=trust_remote_code)
        if tokenizer is None:
            holder = named if adapter and named.file("tokenizer_config.json") else origin
            tokenizer = holder.read(AutoTokenizer, trust_remote_code=trust_remote_code)
            if not tokenizer.chat_template and (file := origin.file("chat_template.json")):  # the processor's
                tokenizer.chat_template = json.loads(file.read_text("utf-8"))["chat_template"]
        if adapter:
            changes = adapter.base_config()
            config.update(changes)
            config.get_text_config().update(changes)
    if _is_empty(tokenizer):
        raise UserError(f"{label} has no tokenizer. Save the model's tokenizer into the same folder.")
    return Opened(label, config, tokenizer, origin, adapter, tokenizer_print)


def open_loaded(
    model: object, tokenizer: PreTrainedTokenizerBase | None, label: str, trust_remote_code: bool
) -> Opened:
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    plain = model.get_base_model() if isinstance(model, PeftModel) else model
    if not isinstance(plain, PreTrainedModel):
        raise UserError(
            f"{label} must be a hub name, a folder, or a model of transformers or peft, not {type(model).__name__}."
        )
    label = f"{label} (a loaded {type(plain).__name__})"
    adapter = Adapter.of(model, label) if getattr(model, "peft_config", None) else None
    origin = InMemory.of(plain, label)
    if tokenizer is None:
        tokenizer = _tokenizer_beside(plain, label, trust_remote_code)
    return Opened(label, copy.deepcopy(origin.config), tokenizer, origin, adapter, fingerprints.of_tokenizer(tokenizer))


def _tokenizer_beside(model: PreTrainedModel, label: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    refusal = UserError(f"{label} needs its tokenizer. Give that after the model, as tokenizer=.")
    if not model.name_or_path:
        raise refusal
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise refusal from error
    if _is_empty(tokenizer):
        raise refusal
    return tokenizer


def _is_empty(tokenizer: PreTrainedTokenizerBase) -> bool:
    """transformers makes such a one up for a folder that has none."""
    return len(tokenizer) <= len(set(tokenizer.all_special_ids))


@contextmanager
def explained(label: str) -> Iterator[None]:
    """Turn whatever goes wrong while a model is read into a UserError."""
    try:
        yield
    except (CoatiError, MemoryError):
        raise
    except Exception as error:  # the hub, safetensors and transformers each have their own kinds
        raise UserError(f"{label} cannot be loaded: {brief(error)}. {_cure(error)}.") from error


def _cure(error: Exception) -> str:
    cause = error.__cause__ or error
    if isinstance(cause, GatedRepoError):
        return f"Ask for access on its page, and {_LOG_IN}"
    if isinstance(cause, RepositoryNotFoundError):
        return f"Check the name. If the model is private, {_LOG_IN}"
    if isinstance(cause, RevisionNotFoundError):
        return "After the @, give one of its branches, tags or commits"
    if "trust_remote_code" in str(error):
        return "If you trust its code, pass --trust_remote_code"
    return "Give a hub name, or a folder with config.json, the weights and the tokenizer"
