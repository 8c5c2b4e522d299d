"""The stages of a step: each is timed, and named if memory runs out in it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from coati.errors import TrainingError, brief

_SHARD = "a sharding --strategy (fsdp, deepspeed_zero3)"
_CURES = {
    "load": ("loading the models", f"--precision bf16, --lora_rank 8, --frozen_models offload, or {_SHARD}"),
    "generate": (
        "generating",
        "a lower --micro_batch_tokens, --max_new_tokens or --experience_batch_size; or --generation sharded",
    ),
    "score": ("scoring", "a lower --micro_batch_tokens, or --frozen_models shard"),
    "update": ("updating", f"a lower --micro_batch_tokens, --grad_checkpoint, --lora_rank 8, {_SHARD}, or --offload"),
    "evaluate": ("evaluating", "a lower --micro_batch_tokens"),
    "save": ("saving", "fewer processes on the first host, whose memory holds each whole model in fp32 while it saves"),
}


@contextmanager
def stage(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        doing, cure = _CURES[name]
        raise TrainingError(f"Out of memory while {doing} ({brief(error)[:120]}). Try, in order: {cure}.") from error


class Stopwatch:
    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        # Each stage ends by reading its results, so the GPU has finished too.
        start = time.perf_counter()
        with stage(name):
            yield
        self.seconds[f"time/{name}"] += time.perf_counter() - start

    def metrics(self, samples: int, tokens: int) -> dict[str, float]:
        """The counts are over all ranks."""
        total = time.perf_counter() - self.start
        rates = {"time/samples_per_second": samples / total, "time/tokens_per_second": tokens / total}
        return {**self.seconds, "time/total": total, **rates}
