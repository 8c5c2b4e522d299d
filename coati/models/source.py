"""Where a model comes from: a hub name, a folder, an adapter on its base, or a tiny random one."""

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from coati.config.options import could_be_hub_name
from coati.errors import CoatiError, UserError, brief
from coati.models.colossalchat import StateDictFile
from coati.models.families import Family, family_named, family_of
from coati.models.lora import base_of_adapter, merge_adapter
from coati.seeding import seeded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A model's config and tokenizer. Its weights are read only by `load`."""

    label: str  # the flag and its value, for messages
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    seed: int
    weights: str | None = None  # None: random
    adapter: Path | None = None
    trust_remote_code: bool = False
    classifies: bool = False
    new_head: bool = False
    state_dict: StateDictFile | None = None  # put over `weights`
    altered: bool = False  # loading `weights` in plain transformers would give another model
    turn_ends: frozenset[int] = frozenset()  # stop tokens that the chat template adds

    @staticmethod
    def open(
        location: str | Path,
        flag: str,
        seed: int = 0,
        trust_remote_code: bool = False,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> "Source":
        """Given a `tokenizer` to stand in for the model's own, it reads only the config."""
        label, folder = f"{flag} {location}", Path(location)
        if folder.is_file():
            raise UserError(f"{label} is a file. Give the folder that holds config.json and the weights.")
        is_hub_name = could_be_hub_name(location) and folder.suffix not in (".pt", ".bin")
        if not folder.exists() and not is_hub_name:
            raise UserError(f"{label}: there is no such folder. Check the path.")
        with _explained(label):
            weights, adapter = str(folder.resolve() if folder.exists() else location), None
            if (folder / "adapter_config.json").exists():
                weights, adapter = base_of_adapter(folder), folder
            config = AutoConfig.from_pretrained(weights, trust_remote_code=trust_remote_code)
            own_tokenizer = (folder / "tokenizer_config.json").exists()
            tokenizer = tokenizer or AutoTokenizer.from_pretrained(
                str(folder) if own_tokenizer else weights, trust_remote_code=trust_remote_code
            )
            if adapter and (folder / "base_config.json").exists():
                config.update(json.loads((folder / "base_config.json").read_text("utf-8")))
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise UserError(f"{label} has no tokenizer. Save the model's tokenizer into the same folder.")
        return Source(label, config, tokenizer, seed, weights, adapter, trust_remote_code, altered=adapter is not None)

    @staticmethod
    def random(family: Family, tokenizer: PreTrainedTokenizerBase, seed: int, **sizes: Any) -> "Source":
        ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        config = AutoConfig.for_model(
            family.model_types[0], vocab_size=len(tokenizer), **ids, **{**family.tiny, **sizes}
        )
        return Source(f"--model {family.name}", config, tokenizer, seed, altered=True)

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def is_encoder(self) -> bool:
        return self.family.is_encoder(self.config)

    @property
    def context(self) -> int | None:
        context = self.family.context(self.config)
        if self.is_encoder and self.tokenizer.model_max_length < (context or 10**6):
            return self.tokenizer.model_max_length
        return context

    @property
    def stop_tokens(self) -> frozenset[int]:
        """EOS and the end-of-turn tokens. Nothing else is ever taken from a generation config."""
        named = None
        if self.weights is not None:
            try:
                named = GenerationConfig.from_pretrained(self.weights).eos_token_id
            except (OSError, ValueError):
                named = None
        tokens = [self.tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
        return frozenset(token for token in tokens if token is not None) | self.turn_ends

    def expect_family(self, name: str | None, flag: str) -> "Source":
        if name is not None and family_named(name, flag) is not self.family:
            raise UserError(
                f"{flag} is {name}, but {self.label} is a {self.config.model_type} model. Leave {flag} out."
            )
        return self

    def with_state_dict(self, file: StateDictFile) -> "Source":
        return replace(self, state_dict=file, altered=True)

    def as_language_model(self) -> "Source":
        changes = self.family.as_decoder(self.config)
        if changes is None:
            raise UserError(f"{self.label} cannot write text; it can only be a reward model. Choose a causal model.")
        if self.tokenizer.eos_token_id is None:
            raise UserError(f"{self.label} has no EOS token, so no reply could end. Set one in its tokenizer.")
        return replace(self, config=self._config_with(changes), altered=self.altered or bool(changes))

    def as_classifier(self, new_head: bool = False) -> "Source":
        """With `new_head` the model has one label, and a head drawn from the seed unless it has one that fits."""
        changes: dict[str, Any] = {}
        if new_head:
            pad_id = _pad_apart_from_eos(self.tokenizer, self.config.get_text_config().vocab_size)
            changes = {"num_labels": 1, "problem_type": None, "pad_token_id": pad_id}
        return replace(self, config=self._config_with(changes), classifies=True, new_head=new_head)

    def load(self) -> PreTrainedModel:
        """The model in fp32 on the CPU, the same on every call."""
        model = self._load_folder()
        if self.state_dict is not None:
            self.state_dict.load_into(model, backbone_only=self.classifies)
            if self.classifies and hasattr(model, "score"):
                model.score.weight.data = self.state_dict.value_head()[0]
        if max(self.tokenizer.get_vocab().values()) >= model.get_input_embeddings().num_embeddings:
            log.warning("%s: its tokenizer has tokens that the model has no embedding for.", self.label)
        return model

    def empty_model(self) -> PreTrainedModel:
        """The model on the meta device: all its shapes, and no weights."""
        kind = AutoModelForSequenceClassification if self.classifies else AutoModelForCausalLM
        with _explained(self.label), torch.device("meta"):
            config = copy.deepcopy(self.config)
            return kind.from_config(config, dtype=torch.float32, trust_remote_code=self.trust_remote_code)

    def _load_folder(self) -> PreTrainedModel:
        kind = AutoModelForSequenceClassification if self.classifies else AutoModelForCausalLM
        options = {"dtype": torch.float32, "trust_remote_code": self.trust_remote_code}
        with _explained(self.label), seeded(self.seed, "weights", kind.__name__):
            if self.weights is None:
                return kind.from_config(copy.deepcopy(self.config), **options)
            model, report = kind.from_pretrained(
                self.weights,
                config=copy.deepcopy(self.config),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
            drawn = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
            if self.adapter is not None:
                model, restored = merge_adapter(model, self.adapter)
                drawn = {key for key in drawn if not key.startswith(tuple(f"{name}." for name in restored))}
        self._refuse_random_weights(model, drawn)
        return model

    def _refuse_random_weights(self, model: PreTrainedModel, drawn: set[str]) -> None:
        heads = tuple(f"{name}." for name in head_names(model))
        if body := sorted(key for key in drawn if not key.startswith(heads)):
            raise UserError(
                f"{self.label} lacks weights, such as {body[0]}. Check that they belong to its config.json."
            )
        if drawn and not self.new_head:
            cure = "Train one with `coati reward`" if self.classifies else "Give a language model"
            raise UserError(f"{self.label} has no trained head ({min(drawn)} is missing). {cure}.")

    def _config_with(self, changes: dict[str, Any]) -> PreTrainedConfig:
        config = copy.deepcopy(self.config)
        config.update(changes)
        return config


def head_names(model: PreTrainedModel) -> list[str]:
    """The modules that sit on top of the backbone's hidden states."""
    names = [
        name
        for name, child in model.named_children()
        if child is not model.base_model and any(True for _ in child.parameters())
    ]
    if getattr(model.base_model, "pooler", None) is not None:
        names.append(f"{model.base_model_prefix}.pooler")
    return names


def _pad_apart_from_eos(tokenizer: PreTrainedTokenizerBase, embeddings: int) -> int:
    """Give `tokenizer` such a pad token: transformers scores the last token that is not padding.

    It is taken from the vocabulary, because a new token would resize the embeddings and orphan LoRA adapters.
    """
    for token in (tokenizer.pad_token, tokenizer.unk_token):
        if token not in (None, tokenizer.eos_token) and tokenizer.convert_tokens_to_ids(token) < embeddings:
            break
    else:  # the longest token is the least likely to end a text
        ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
        token = max(ordinary, key=lambda text: (len(text), text))
    tokenizer.add_special_tokens({"pad_token": token})
    return tokenizer.pad_token_id


@contextmanager
def _explained(label: str) -> Iterator[None]:
    try:
        yield
    except (CoatiError, MemoryError):
        raise
    except Exception as error:  # the hub, safetensors and transformers each have their own kinds
        cure = "Give a hub name, or a folder with config.json, the weights and the tokenizer"
        if "trust_remote_code" in str(error):
            cure = "If you trust its code, pass --trust_remote_code"
        raise UserError(f"{label} cannot be loaded: {brief(error)}. {cure}.") from error
