"""The shapes and sizes that are timed, and the tokenizer of their random models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PretrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from coati.config.bench import BenchConfig
from coati.config.placement import PlacementOptions
from coati.errors import UserError

SPECIAL_WORDS = ("<pad>", "<s>", "</s>")


def _llama(width: int, inner: int, layers: int, heads: int, kv_heads: int, **rest: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 8192}
    return {"model_type": "llama", "tie_word_embeddings": True, **sizes, **rest}


def _family(model_type: str, **rest: Any) -> dict[str, Any]:
    return _llama(256, 1024, 4, 4, 2, vocab_size=49152, head_dim=64) | {"model_type": model_type, **rest}


def _smolvlm(text: dict[str, Any], width: int, layers: int, heads: int) -> dict[str, Any]:
    tower = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    tower |= {"num_attention_heads": heads, "image_size": 512, "patch_size": 16}
    text = text | SPECIAL | {"tie_word_embeddings": False}
    return {"model_type": "idefics3", "text_config": text, "vision_config": tower, "scale_factor": 4}


SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 512}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 1024},
    "tiny-llama": _llama(64, 128, 2, 4, 2, vocab_size=1024),
    "distilgpt2": {"model_type": "gpt2", "n_layer": 6},
    "gpt2": {"model_type": "gpt2"},
    "smollm2-135m": _llama(576, 1536, 30, 9, 3, vocab_size=49152),
    "llama-1b": _llama(2048, 8192, 16, 32, 8, vocab_size=128256),  # Llama 3.2
    "llama-7b": _llama(4096, 11008, 32, 32, 32, vocab_size=32000, tie_word_embeddings=False),  # Llama 2
    "tiny-smolvlm": _smolvlm(_llama(64, 128, 2, 4, 2, vocab_size=1024), 16, 1, 2),
    "smolvlm-256m": _smolvlm(_llama(576, 1536, 30, 9, 3, vocab_size=49280), 768, 12, 12),
    # One size in several families. The windows are shorter than the rows of `cpu-families`.
    "llama-256": _family("llama"),
    "mistral-256": _family("mistral", sliding_window=64),
    "gemma2-256": _family("gemma2", sliding_window=64, query_pre_attn_scalar=64),
    "gpt-oss-256": _family("gpt_oss", sliding_window=64, max_position_embeddings=131072, **_EXPERTS),
    "qwen3.5-256": _family("qwen3_5_text", linear_value_head_dim=64, rope_parameters=_SECTIONS, **_LINEAR),
}


@dataclass(frozen=True)
class Workload:
    shape: str
    experience_batch_size: int
    min_input_len: int
    max_input_len: int
    max_new_tokens: int  # in a turn
    command: str = "ppo"
    group_size: int = 1
    stop_one_in: int | None = None  # tokens of the vocabulary, which makes replies about that long
    turns: int = 1
    has_images: bool = False  # one for each prompt
    iterations: int = 3

    @staticmethod
    def of(config: BenchConfig, on_gpu: bool) -> "Workload":
        if config.shape and config.pretrain:
            raise UserError("--shape and --pretrain both name the model. Leave one out.")
        name = config.workload or ("gpu-gpt2" if on_gpu else "cpu-small")
        named = WORKLOADS[name]
        for setting in fields(config):
            if setting.name in named.unused_settings and getattr(config, setting.name) != setting.default:
                raise UserError(f"--{setting.name} does not apply to --workload {name}. Leave it out.")
        given = {size.name: value for size in fields(named) if (value := getattr(config, size.name, None)) is not None}
        workload = replace(named, **given)
        if workload.experience_batch_size % workload.group_size:
            problem = f"--group_size {workload.group_size} does not divide {workload.experience_batch_size} samples"
            raise UserError(f"{problem}. Change it, or --experience_batch_size.")
        if config.min_input_len is None:
            return replace(workload, min_input_len=min(workload.min_input_len, workload.max_input_len))
        if config.max_input_len is not None and config.min_input_len > config.max_input_len:
            raise UserError("--min_input_len is above --max_input_len. Lower it.")
        return replace(workload, max_input_len=max(workload.min_input_len, workload.max_input_len))

    @property
    def is_supervised(self) -> bool:
        return self.command in ("sft", "dpo")

    @property
    def unused_settings(self) -> set[str]:
        if self.turns > 1:
            return {"dataset", "pretrain", "stop_tokens"}
        unused = {"endpoint", "slow_tools"}
        if self.is_supervised:
            placement = {setting.name for setting in fields(PlacementOptions)}
            return unused | placement | {"train_batch_size", "group_size", "stop_tokens"}
        if self.has_images:
            return unused | {"dataset", "pretrain", "stop_tokens"}
        return unused | ({"dataset", "group_size"} if self.command == "ppo" else {"dataset"})

    @property
    def model_config(self) -> PretrainedConfig:
        return AutoConfig.for_model(**SHAPES[self.shape], **SPECIAL)


WORKLOADS = {
    "cpu-small": Workload("distilgpt2", 32, 8, 64, 32),
    "gpu-gpt2": Workload("gpt2", 256, 8, 32, 64),
    "gpu-1b": Workload("llama-1b", 128, 64, 256, 256),
    "cpu-grpo": Workload("smollm2-135m", 16, 180, 220, 64, "grpo", group_size=8),
    "cpu-agent": Workload("smollm2-135m", 16, 180, 220, 24, "grpo", group_size=8, turns=3),
    "cpu-images": Workload("smolvlm-256m", 16, 16, 32, 32, "grpo", group_size=8, has_images=True),
    "cpu-families": Workload("llama-256", 32, 64, 128, 128, "grpo", group_size=8, stop_one_in=32),
    "gpu-grpo": Workload("llama-1b", 256, 256, 512, 2048, "grpo", group_size=8, stop_one_in=256),
    "cpu-dpo": Workload("distilgpt2", 8, 8, 160, 72, "dpo", iterations=6),
    "cpu-sft": Workload("distilgpt2", 8, 8, 160, 72, "sft", iterations=6),
}


def numerals(size: int, extra_words: Sequence[str] = ()) -> PreTrainedTokenizerBase:
    """Make a tokenizer whose token n, past the special and extra words, is "n". So any tokens survive as text."""
    words = [*SPECIAL_WORDS, *extra_words]
    words += map(str, range(len(words), size))
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", padding_side="left")


def spelled(tokens: Iterable[int]) -> str:
    """A real model's first tokens have no numeral, so the first that has one stands in."""
    return " ".join(str(max(token, len(SPECIAL_WORDS))) for token in tokens)
