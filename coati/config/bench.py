"""Timing PPO."""

from dataclasses import dataclass

from coati.config.common import EngineConfig, Location
from coati.config.options import option
from coati.config.placement import PlacementOptions

SHAPES = ("tiny", "distilgpt2", "gpt2", "llama-1b", "llama-7b")
WORKLOADS = ("cpu-small", "gpu-gpt2", "gpu-1b")


@dataclass(frozen=True, kw_only=True)
class BenchConfig(PlacementOptions, EngineConfig):
    """Time PPO iterations at fixed prompt and reply lengths."""

    workload: str | None = option(
        None, "a shape with its sizes (default: gpu-gpt2 on a GPU, else cpu-small)", choices=WORKLOADS
    )
    shape: str | None = option(None, "four models of this shape, with random weights", choices=SHAPES)
    pretrain: Location | None = option(None, "four copies of this model instead: a hub name or a folder")
    experience_batch_size: int | None = option(None, "samples in an iteration, for each rank", least=1)
    train_batch_size: int | None = option(None, "samples in an optimizer step, for each rank (default: all)", least=1)
    min_input_len: int | None = option(None, "fewest tokens in a prompt", least=1)
    max_input_len: int | None = option(None, "most tokens in a prompt", least=1)
    max_new_tokens: int | None = option(None, "tokens in a reply", least=1)
    stop_tokens: tuple[int, ...] = option((), "token ids that end a reply early, for uneven lengths", least=0)
    iterations: int = option(3, "how many are timed, after one that warms up", least=1)
    compile: bool | None = option(None, "compile the models' blocks (default: on a GPU, as a long run does)")
    json: bool = option(False, "print one JSON object instead of a table")
