"""Timing a trainer."""

from dataclasses import dataclass

from coati.config.common import EngineConfig, Location
from coati.config.options import option
from coati.config.placement import PlacementOptions

FAMILY_SHAPES = ("llama-256", "mistral-256", "gemma2-256", "gpt-oss-256", "qwen3.5-256")
TEXT_SHAPES = ("tiny", "tiny-llama", "distilgpt2", "gpt2", "smollm2-135m", "llama-1b", "llama-7b", *FAMILY_SHAPES)
SHAPES = (*TEXT_SHAPES, "tiny-smolvlm", "smolvlm-256m")
PPO_WORKLOADS = ("cpu-small", "gpu-gpt2", "gpu-1b")
WORKLOADS = (*PPO_WORKLOADS, "cpu-grpo", "cpu-agent", "cpu-images", "cpu-families", "gpu-grpo", "cpu-dpo", "cpu-sft")


@dataclass(frozen=True, kw_only=True)
class BenchConfig(PlacementOptions, EngineConfig):
    """Time iterations of PPO, GRPO, DPO or SFT at known lengths."""

    workload: str | None = option(
        None, "a trainer, a shape and sizes (default: PPO's gpu-gpt2 on a GPU, else cpu-small)", choices=WORKLOADS
    )
    shape: str | None = option(None, "models of this shape, with random weights", choices=SHAPES)
    pretrain: Location | None = option(None, "time this model instead of a random one: a hub name or a folder")
    dataset: Location | None = option(None, "for DPO and SFT, with --pretrain: preference pairs instead of random rows")
    experience_batch_size: int | None = option(None, "samples, rows or pairs in an iteration, for each rank", least=1)
    train_batch_size: int | None = option(None, "samples in an optimizer step, for each rank (default: all)", least=1)
    group_size: int | None = option(None, "for GRPO: samples for each prompt", least=2)
    min_input_len: int | None = option(None, "fewest tokens in a prompt", least=1)
    max_input_len: int | None = option(None, "most tokens in a prompt", least=1)
    max_new_tokens: int | None = option(None, "tokens in a reply", least=1)
    stop_tokens: tuple[int, ...] = option((), "token ids that end a reply early, for uneven lengths", least=0)
    endpoint: bool = option(False, "for cpu-agent: play it with the openai client, through the endpoint of --agent")
    slow_tools: bool = option(False, "with --endpoint: each call of the tool takes from 0.1 to 5 seconds")
    iterations: int | None = option(
        None, "how many are timed, after one that warms up (default: 3, or 6 for DPO and SFT)", least=1
    )
    compile: bool | None = option(None, "compile the models' blocks (default: on a GPU, as a long run does)")
    json: bool = option(False, "print one JSON object instead of a table")
