"""Where a model comes from: a hub name, a folder, a loaded model, an adapter on its base, or a tiny random one."""

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from coati.errors import CoatiError, UserError, brief
from coati.images.families import open_processor
from coati.images.image import require_pillow
from coati.images.processor import PROCESSOR_FILES, Processor
from coati.models import fingerprints
from coati.models.adapters import Adapter
from coati.models.architectures import classifier_class, from_config, head_names, language_model_class
from coati.models.colossalchat import StateDictFile
from coati.models.families import Family, family_named, family_of
from coati.models.lora import merge
from coati.models.origins import InMemory, Stored
from coati.models.towers import is_wrapper, park_towers, restore_towers
from coati.models.vocabulary import embeddings_needed, pad_apart_from_eos, resize_embeddings, with_vocabulary
from coati.seeding import seeded

log = logging.getLogger(__name__)

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Source:
    """A model's config and tokenizer. Its weights are read only by `load`."""

    label: str  # the flag and its value, for messages
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    seed: int
    origin: Stored | InMemory | None = None  # None: random weights
    adapter: Adapter | None = None
    trust_remote_code: bool = False
    classifies: bool = False
    new_head: bool = False
    state_dict: StateDictFile | None = None  # put over the origin's weights
    altered: bool = False  # an adapter aside, plain transformers would not find this model under the origin's name
    turn_ends: frozenset[int] = frozenset()  # stop tokens that the chat template adds
    resized_from: int | None = None  # the origin's vocabulary, if the config's is another
    text_only: bool = False  # whether the text model is taken out of a wrapper that also reads images
    opened_as: tuple[str, ...] = ()  # the fingerprints of its weights when it was opened
    tokenizer_print: str = ""  # the fingerprint of a tokenizer from elsewhere; empty if the model's files cover it
    max_image_pixels: int | None = None

    @staticmethod
    def of(model: object, tokenizer: object, label: str, seed: int = 0, trust_remote_code: bool = False) -> "Source":
        """`model` is a name, a folder or a loaded model. `label` is the argument or flag that gave it."""
        if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise UserError(
                f"The tokenizer of {label} must be one of transformers', not {type(tokenizer).__name__}. "
                "Load it with AutoTokenizer, or take a processor's .tokenizer."
            )
        tokenizer = copy.deepcopy(tokenizer)  # a run may set its pad token and template
        if isinstance(model, str | PathLike):
            return Source.open(str(model), label, seed, trust_remote_code, tokenizer)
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
        source = Source(label, copy.deepcopy(origin.config), tokenizer, seed, origin, adapter, trust_remote_code)
        return source._opened(fingerprints.of_tokenizer(tokenizer))

    @staticmethod
    def open(
        location: str | Path,
        flag: str,
        seed: int = 0,
        trust_remote_code: bool = False,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> "Source":
        """Given a `tokenizer` to stand in for the model's own, it fetches only the config and any adapter."""
        label = f"{flag} {location}"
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
                tokenizer.chat_template = _processors_template(origin, config, tokenizer) or tokenizer.chat_template
            if adapter:
                changes = adapter.base_config()
                config.update(changes)
                config.get_text_config().update(changes)
        if _is_empty(tokenizer):
            raise UserError(f"{label} has no tokenizer. Save the model's tokenizer into the same folder.")
        return Source(label, config, tokenizer, seed, origin, adapter, trust_remote_code)._opened(tokenizer_print)

    def _opened(self, tokenizer_print: str) -> "Source":
        """Give every token an embedding, and take the fingerprints that later show any change."""
        source = replace(self, altered=isinstance(self.origin, InMemory), tokenizer_print=tokenizer_print)
        return replace(source._fit_vocabulary(), opened_as=self._fingerprints())

    def _fit_vocabulary(self) -> "Source":
        stored = getattr(self.config.get_text_config(), "vocab_size", None)
        if stored is None:
            return self
        trained = (self.adapter and self.adapter.embeddings) or stored
        size = max(trained, embeddings_needed(self.tokenizer))
        if size == stored:
            return self
        if size > trained:
            log.info("%s: the embeddings grow from %d to %d, for the tokenizer's tokens.", self.label, trained, size)
        config = with_vocabulary(self.config, size)
        return replace(self, config=config, resized_from=stored, altered=self.altered or size > trained)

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
    def was_classifier(self) -> bool:
        """As it was saved or loaded. One label alone proves nothing: GPT-2's configs have that too."""
        if self.adapter and self.adapter.brings("score.weight"):
            return True
        names = [self.origin.kind.__name__] if isinstance(self.origin, InMemory) else self.config.architectures or ()
        if any(name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in names):
            return False
        return self.config.num_labels == 1 or any("SequenceClassification" in name for name in names)

    @property
    def context(self) -> int | None:
        context = self.family.context(self.config)
        if self.is_encoder and self.tokenizer.model_max_length < (context or 10**6):
            return self.tokenizer.model_max_length
        return context

    @property
    def has_new_tokens(self) -> bool:
        """Whether some embeddings have never been trained."""
        trained = (self.adapter and self.adapter.embeddings) or self.resized_from
        return self.resized_from is not None and trained != self.config.get_text_config().vocab_size

    @property
    def stop_tokens(self) -> frozenset[int]:
        """EOS and the end-of-turn tokens. Nothing else is ever taken from a generation config."""
        generation = self.origin and self.origin.generation_config()
        named = generation and generation.eos_token_id
        tokens = [self.tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
        return frozenset(token for token in tokens if token is not None) | self.turn_ends

    @property
    def reads_images(self) -> bool:
        return is_wrapper(self.config) and not self.text_only

    def processor_files(self) -> list[Path]:
        """Those that the adapter has, or else the model's."""
        places = filter(None, [self.adapter.stored if self.adapter else None, self.origin])
        found = (list(filter(None, map(place.file, PROCESSOR_FILES))) for place in places)
        return next(filter(None, found), [])

    @cached_property
    def processor(self) -> Processor:
        """What prepares images for the model. It needs Pillow, so it is opened only when an image is met."""
        if not self.reads_images:
            raise UserError(f"{self.label} reads no images. Choose a multimodal model.")
        if not (files := self.processor_files()):
            raise UserError(f"{self.label} has no image processor. Save the model's processor into the same folder.")
        require_pillow()
        with explained(f"The image processor of {self.label}"):
            return open_processor(files[0].parent, self.config, self.tokenizer, self.max_image_pixels)

    def with_image_limit(self, max_pixels: int | None) -> "Source":
        return self if max_pixels in (None, self.max_image_pixels) else replace(self, max_image_pixels=max_pixels)

    def fingerprint(self) -> str:
        """Stands for the weights, config and tokenizer as they were opened, wherever they are kept."""
        return fingerprints.digest(self.config.model_type, *self.opened_as, self.tokenizer_print)

    def inputs(self) -> list[Path]:
        """The local files and folders that it reads."""
        places = [self.adapter and self.adapter.stored, self.origin]
        folders = [place.folder for place in places if isinstance(place, Stored) and place.folder]
        return folders + ([self.state_dict.path.resolve()] if self.state_dict else [])

    def expect_family(self, name: str | None, flag: str) -> "Source":
        if name is not None and family_named(name, flag) is not self.family:
            raise UserError(
                f"{flag} is {name}, but {self.label} is a {self.config.model_type} model. Leave {flag} out."
            )
        return self

    def with_state_dict(self, file: StateDictFile) -> "Source":
        with explained(file.label):
            opened_as = (*self.opened_as, fingerprints.of_file(file.path))
        return replace(self, state_dict=file, altered=True, opened_as=opened_as)

    def as_language_model(self) -> "Source":
        changes = self.family.as_decoder(self.config)
        if changes is None:
            raise UserError(f"{self.label} cannot write text; it can only be a reward model. Choose a causal model.")
        if self.tokenizer.eos_token_id is None:
            raise UserError(f"{self.label} has no EOS token, so no reply could end. Set one in its tokenizer.")
        return replace(self, config=self._config_with(changes), altered=self.altered or bool(changes))

    def as_classifier(self, new_head: bool = False) -> "Source":
        """With `new_head` the model has one label, and a head drawn from the seed unless it has one that fits."""
        if not new_head:
            return replace(self, classifies=True, new_head=False)
        tokenizer = copy.deepcopy(self.tokenizer)  # it may get a pad token, which must not stay on the user's model
        pad = {"pad_token_id": pad_apart_from_eos(tokenizer, self.config.get_text_config().vocab_size)}
        config = self._config_with({"num_labels": 1, "problem_type": None, **pad}, **pad)
        return replace(self, config=config, tokenizer=tokenizer, classifies=True, new_head=True)

    def bare(self) -> "Source":
        """The text model alone, with just the embeddings that its files have."""
        bare = replace(self, config=with_vocabulary(self.config, self.resized_from), resized_from=None, text_only=True)
        return bare.as_classifier(new_head=True) if self.new_head else bare  # its pad token must have an embedding

    def load(self, merged: bool = True) -> PreTrainedModel:
        """The model in fp32 on the CPU, the same on every call. Unless `merged`, its adapter is left off.

        Weights that need no change are deferred: they stay in their files until they are used.
        """
        self._refuse_changes()
        head = "AutoModelForSequenceClassification" if self.classifies else "AutoModelForCausalLM"
        with explained(self.label), seeded(self.seed, "weights", head):
            if self.origin is None:
                model = from_config(self._kind, self.config, self.trust_remote_code)
            else:
                model = self._load_origin(self.origin)
            if self.adapter and self.adapter.embeddings:
                resize_embeddings(model, self.adapter.embeddings)
            if self.adapter and merged:
                adapted = self.adapter.attach(model, self.label)
                restore_towers(model)
                model = merge(adapted).requires_grad_()
            if self.state_dict is not None:
                self.state_dict.load_into(model, backbone_only=self.classifies)
                if self.classifies and hasattr(model, "score"):
                    model.score.weight.data = self.state_dict.value_head()[0]
            if self.has_new_tokens:  # a state-dict file may have brought them
                size = self.config.get_text_config().vocab_size
                resize_embeddings(model, max(size, model.get_input_embeddings().num_embeddings))
        if is_wrapper(self.config) and not is_wrapper(model.config):
            log.warning("Only the text model of %s is loaded, so an export of it will not read images.", self.label)
        size = model.get_input_embeddings().num_embeddings
        if unreadable := [token for token, index in self.tokenizer.get_added_vocab().items() if index >= size]:
            log.warning("%s has no embedding for %s, so no row may hold that.", self.label, ", ".join(unreadable[:3]))
        park_towers(model)
        return model

    def empty_model(self) -> PreTrainedModel:
        """The model on the meta device: all its shapes, and no weights."""
        with explained(self.label), torch.device("meta"):
            model = from_config(self._kind, self.config, self.trust_remote_code)
        park_towers(model)
        return model

    @property
    def _kind(self) -> Any:
        given = self.origin.kind if isinstance(self.origin, InMemory) else None
        if self.classifies:
            return classifier_class(self.config, given)
        return AutoModelForCausalLM if self.text_only and not given else language_model_class(self.config, given)

    def _load_origin(self, origin: Stored | InMemory) -> PreTrainedModel:
        config = with_vocabulary(self.config, self.resized_from)
        model, report = origin.load(self._kind, config, self.trust_remote_code)
        drawn = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        self._refuse_random_weights(model, {key for key in drawn if not (self.adapter and self.adapter.brings(key))})
        if self.resized_from:
            model.config.get_text_config().pad_token_id = getattr(self.config.get_text_config(), "pad_token_id", None)
        return model

    def _fingerprints(self) -> tuple[str, ...]:
        with explained(self.label):
            prints = [self.origin.fingerprint()] if self.origin else []
            if self.adapter:
                prints.append(self.adapter.fingerprint())
            if self.state_dict:
                prints.append(fingerprints.of_file(self.state_dict.path))
        return tuple(prints)

    def _refuse_changes(self) -> None:
        if missing := [path for path in self.inputs() if not path.exists()]:
            raise UserError(f"{self.label}: {missing[0]} has been moved or deleted since it was opened. Put it back.")
        if self._fingerprints() != self.opened_as:
            places = " or ".join(map(str, self.inputs())) or "the loaded model"
            raise UserError(f"{self.label} has changed since it was opened ({places}). Put the earlier one back.")

    def _refuse_random_weights(self, model: PreTrainedModel, drawn: set[str]) -> None:
        heads = tuple(f"{name}." for name in head_names(model))
        if body := sorted(key for key in drawn if not key.startswith(heads)):
            raise UserError(
                f"{self.label} lacks weights, such as {body[0]}. Check that they belong to its config.json."
            )
        if drawn and not self.new_head:
            cure = "Train one with `coati reward`" if self.classifies else "Give a language model"
            raise UserError(f"{self.label} has no trained head ({min(drawn)} is missing). {cure}.")

    def _config_with(self, changes: dict[str, Any], **for_text_model: Any) -> PreTrainedConfig:
        config = copy.deepcopy(self.config)
        config.update(changes)
        config.get_text_config().update(for_text_model)
        return config


def _processors_template(origin: Stored, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Older models keep the template for images in a file of its own, and their tokenizer has none or one for text."""
    own = tokenizer.chat_template
    if own and (not is_wrapper(config) or "image" in str(own) or origin.file("chat_template.jinja")):
        return None
    file = origin.file("chat_template.json")
    return json.loads(file.read_text("utf-8"))["chat_template"] if file else None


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
    if isinstance(error, ImportError):
        return "Install the package that it needs"
    return "Give a hub name, or a folder with config.json, the weights and the tokenizer"
