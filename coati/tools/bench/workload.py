"""The models and prompts that are timed."""

import random
from dataclasses import dataclass, fields, replace
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PretrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from coati.config.bench import BenchConfig
from coati.embedded import helpdesk
from coati.errors import UserError
from coati.models import Source
from coati.models.lengths import within_context


def _llama(width: int, inner: int, layers: int, kv_heads: int, **rest: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return {"model_type": "llama", **sizes, "num_attention_heads": 32, "num_key_value_heads": kv_heads, **rest}


SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 1024},
    "distilgpt2": {"model_type": "gpt2", "n_layer": 6},
    "gpt2": {"model_type": "gpt2"},
    "llama-1b": _llama(2048, 8192, 16, 8, vocab_size=128256, tie_word_embeddings=True),  # Llama 3.2
    "llama-7b": _llama(4096, 11008, 32, 32, vocab_size=32000),  # Llama 2
}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Workload:
    shape: str
    experience_batch_size: int
    min_input_len: int
    max_input_len: int
    max_new_tokens: int

    @staticmethod
    def of(config: BenchConfig, on_gpu: bool) -> "Workload":
        if config.shape and config.pretrain:
            raise UserError("--shape and --pretrain both name the model. Leave one out.")
        named = WORKLOADS[config.workload or ("gpu-gpt2" if on_gpu else "cpu-small")]
        given = {size.name: value for size in fields(named) if (value := getattr(config, size.name)) is not None}
        workload = replace(named, **given)
        if config.min_input_len is None:
            return replace(workload, min_input_len=min(workload.min_input_len, workload.max_input_len))
        if config.max_input_len is not None and config.min_input_len > config.max_input_len:
            raise UserError("--min_input_len is above --max_input_len. Lower it.")
        return replace(workload, max_input_len=max(workload.min_input_len, workload.max_input_len))

    @property
    def model_config(self) -> PretrainedConfig:
        return AutoConfig.for_model(**SHAPES[self.shape], **SPECIAL)

    def open(self, config: BenchConfig, ranks: int) -> tuple[Source, list[list[int]]]:
        """The model, and the prompts of all ranks. A trained model gets English, and a random one random tokens."""
        rng = random.Random(config.seed)
        if config.pretrain is None:
            shape = self.model_config
            source = Source(f"--shape {self.shape}", shape, numerals(shape.vocab_size), config.seed)
            text = rng.choices(range(len(SPECIAL), shape.vocab_size), k=2**16 + self.max_input_len)
        else:
            source = Source.open(config.pretrain, "--pretrain", config.seed, config.trust_remote_code)
            words = " ".join(" ".join(row.values()) for row in helpdesk.sft_rows(200 + self.max_input_len // 10))
            text = source.tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]
            source = replace(source, tokenizer=numerals(source.config.get_text_config().vocab_size))
        within_context(self.max_input_len + self.max_new_tokens + 1, "--max_input_len plus --max_new_tokens", source)
        starts = [rng.randrange(len(text) - self.max_input_len) for _ in range(self.experience_batch_size * ranks)]
        prompts = [text[start : start + rng.randint(self.min_input_len, self.max_input_len)] for start in starts]
        return source.as_language_model(), prompts


WORKLOADS = {
    "cpu-small": Workload("distilgpt2", 32, 8, 64, 32),
    "gpu-gpt2": Workload("gpt2", 256, 8, 32, 64),
    "gpu-1b": Workload("llama-1b", 128, 64, 256, 256),
}


def numerals(size: int) -> PreTrainedTokenizerBase:
    """Token n is the word "n", so that a reply keeps its length on its way through text to the reward model."""
    words = ["<pad>", "<s>", "</s>", *map(str, range(len(SPECIAL), size))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", padding_side="left")
