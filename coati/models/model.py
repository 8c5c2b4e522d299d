"""The public models. Each says where its weights come from; a strategy loads them, in shards if it can."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from peft import LoraConfig
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from coati.errors import UserError
from coati.models.network import Network
from coati.models.source import Source

ModelT = TypeVar("ModelT", bound="Model")


class Model:
    """`model` is a hub name, a folder, or a loaded `transformers` or `peft` model, of which a copy is trained."""

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        lora: LoraConfig | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        name = type(self).__name__
        if lora is not None and not isinstance(lora, LoraConfig):
            raise UserError(f"{name}: lora must be a peft.LoraConfig, not {type(lora).__name__}.")
        if isinstance(model, Model):
            raise UserError(f"{name} takes a name, a folder or a loaded model, not another {type(model).__name__}.")
        is_open = isinstance(model, Source)
        self.source = model if is_open else self._in_role(Source.of(model, tokenizer, name, 0, trust_remote_code))
        self.lora = lora
        self.settings: dict[str, Any] = {} if is_open else {"pretrain": model}  # the config fields that it stands for
        self.network: Network | None = None  # the live module, once a trainer in this process has loaded it
        self.trained_in: Path | None = None  # the folder of the last run that trained it

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.source.tokenizer

    @property
    def config(self) -> PreTrainedConfig:
        return self.source.config

    @property
    def transformer(self) -> PreTrainedModel:
        """The live `transformers` model. Under a sharding strategy its parameters are this rank's shards."""
        if self.network is None:
            raise UserError(f"{self.source.label} is not loaded in this process. A trainer's fit() loads it.")
        return self.network.transformer

    def standing_for(self: ModelT, **settings: Any) -> ModelT:
        self.settings = settings
        return self

    def _in_role(self, source: Source) -> Source:
        return source


class Actor(Model):
    """A causal language model: the policy."""

    def _in_role(self, source: Source) -> Source:
        return source.as_language_model()


class Critic(Model):
    """A causal backbone under a value head. From a reward model it takes the head too; else that starts at zero."""

    def _in_role(self, source: Source) -> Source:
        if not source.was_classifier:
            return source.as_language_model()
        if source.is_encoder:
            raise UserError(f"{source.label} is an encoder, but a critic must be causal. Give the actor's model.")
        return source.as_classifier()


class RewardModel(Model):
    """A sequence classifier, or a model that is to become one. `label` is the class to reward, if it has several."""

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        lora: LoraConfig | None = None,
        trust_remote_code: bool = False,
        label: str | None = None,
    ) -> None:
        super().__init__(model, tokenizer, lora=lora, trust_remote_code=trust_remote_code)
        if not isinstance(label, str | None):
            raise UserError(f"RewardModel: label must be a class's name, not {label!r}.")
        self.label = label

    def source_for(self, training: bool) -> Source:
        """Only training may draw a new head."""
        return self.source if self.source.classifies else self.source.as_classifier(new_head=training)


def default_critic(actor: Actor, rewards: Sequence[object], same_vocabulary: bool | None = None) -> Critic:
    """A critic reads the actor's tokens one by one, so a reward model can start it only if it could do the same."""
    first = next((item.source_for(training=False) for item in rewards if isinstance(item, RewardModel)), None)
    if first is None or first.is_encoder:
        return Critic(actor.source)
    if same_vocabulary is None:
        same_vocabulary = first.tokenizer.get_vocab() == actor.tokenizer.get_vocab()
    reads_as_far = first.context is None or first.context >= (actor.source.context or math.inf)
    return Critic(first if same_vocabulary and reads_as_far else actor.source)
