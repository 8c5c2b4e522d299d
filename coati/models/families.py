"""One small adapter for each model family. It holds only what differs."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import gelu
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from coati.errors import UserError
from coati.models.towers import is_wrapper

_TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


class Family:
    """The generic adapter, for any other model. Its fast routes are tried against the plain one before use."""

    name = "generic"
    model_types: tuple[str, ...] = ()  # the first is the tiny model's
    tiny: ClassVar[Mapping[str, Any]] = {}
    packs: bool | None = None  # whether attention can be replaced, so that rows need no padding; None: try it
    lora_targets: tuple[str, ...] | str = "all-linear"

    def is_encoder(self, config: PreTrainedConfig) -> bool:
        """Whether tokens see later ones too."""
        if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
            return not getattr(config, "is_decoder", False)
        return not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_wrapper(config) or hasattr(config, "auto_map"))

    def as_decoder(self, config: PreTrainedConfig) -> dict[str, Any] | None:
        """The changes to `config` that make the model write text. None if it cannot."""
        return None if self.is_encoder(config) else {}

    def first_position(self, config: PreTrainedConfig) -> int:
        return 0

    def context(self, config: PreTrainedConfig) -> int | None:
        """The most tokens in a row, if there is a limit."""
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        return positions - self.first_position(config) if positions and positions > 0 else None

    def before_head(self, model: PreTrainedModel, hidden: Tensor) -> Tensor:
        """What stands between the backbone and the output embeddings: [N, H] -> [N, H]."""
        return hidden

    def classify_first(self, model: PreTrainedModel, hidden: Tensor) -> Tensor:
        """An encoder's head on the first token of each row: [B, H] -> [B, labels]. Needed only if it `packs`."""
        raise NotImplementedError


class GPT2(Family):
    name = "gpt2"
    model_types = ("gpt2",)
    tiny = _TINY
    packs = True
    lora_targets = ("c_attn", "c_proj", "c_fc")


class Bloom(Family):
    name = "bloom"
    model_types = ("bloom",)
    tiny = _TINY
    packs = False  # its ALiBi attention has no hook
    lora_targets = ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h")


class OPT(Family):
    name = "opt"
    model_types = ("opt",)
    tiny: ClassVar = {**_TINY, "ffn_dim": 128, "word_embed_proj_dim": 32}  # projects, as OPT-350m does
    packs = True
    lora_targets = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")


class Llama(Family):
    name = "llama"
    model_types = ("llama",)
    tiny: ClassVar = {**_TINY, "hidden_size": 96, "intermediate_size": 192, "num_key_value_heads": 2}
    packs = True
    lora_targets = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Roberta(Family):
    name = "roberta"
    model_types = ("roberta", "xlm-roberta")
    tiny: ClassVar = {**_TINY, "intermediate_size": 128, "max_position_embeddings": 1026}
    packs = True
    lora_targets = ("query", "key", "value", "output.dense", "intermediate.dense")

    def as_decoder(self, config: PreTrainedConfig) -> dict[str, Any]:
        return {} if config.is_decoder else {"is_decoder": True}

    def first_position(self, config: PreTrainedConfig) -> int:
        return config.pad_token_id + 1

    def before_head(self, model: PreTrainedModel, hidden: Tensor) -> Tensor:
        return model.lm_head.layer_norm(gelu(model.lm_head.dense(hidden)))

    def classify_first(self, model: PreTrainedModel, hidden: Tensor) -> Tensor:
        return model.classifier(hidden[:, None])


class Deberta(Family):
    name = "deberta"
    model_types = ("deberta-v2", "deberta")
    tiny: ClassVar = {**_TINY, "intermediate_size": 128, "pooler_hidden_size": 64, "max_position_embeddings": 1024}
    packs = False  # its disentangled attention has no hook
    lora_targets = ("in_proj", "query_proj", "key_proj", "value_proj", "output.dense", "intermediate.dense")


FAMILIES: dict[str, Family] = {
    family.name: family for family in (GPT2(), Bloom(), OPT(), Llama(), Roberta(), Deberta())
}


def register_family(kind: type[Family]) -> type[Family]:
    """A class decorator: use this adapter for its `model_types`, and make `--model` take its `name`."""
    FAMILIES[kind.name] = kind()
    return kind


def family_named(name: str, flag: str) -> Family:
    if name not in FAMILIES:
        other = f"A model's name or folder goes in {'--rm_path' if flag == '--rm_model' else '--pretrain'}"
        raise UserError(f"{flag} {name!r} is unknown. {other}. {flag} is a family, one of {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def family_of(config: PreTrainedConfig) -> Family:
    newest_first = reversed(FAMILIES.values())
    return next((family for family in newest_first if config.model_type in family.model_types), Family())
