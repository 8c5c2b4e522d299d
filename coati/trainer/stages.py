"""The stages of a step: each is timed, and named if memory runs out in it."""

import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from coati.distributed.process_group import all_stopped_alike
from coati.errors import OutOfMemory, TrainingError, brief
from coati.strategies.shortage import is_out_of_memory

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
    "save": ("saving", "--offload, or fewer processes on each host"),
}
_FOR_ONE_ROW = (
    f"{_SHARD}, --offload, --frozen_models offload, --lora_rank 8, or shorter rows (--max_len, or in RL --max_seq_len)"
)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Turn running out of memory into an error that names the stage, and the flags that would help there."""
    try:
        yield
    except (MemoryError, RuntimeError, OutOfMemory) as error:
        if not isinstance(error, OutOfMemory) and not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # their tensors would leave no room to save
        doing, cure = _CURES[name]
        if isinstance(error, OutOfMemory):
            doing, cure = f"{doing} with one row at a time", _FOR_ONE_ROW
        failure = TrainingError(f"Out of memory while {doing} ({brief(error)[:120]}). Try, in order: {cure}.")
        failure.on_all_ranks = getattr(error, "on_all_ranks", False) or all_stopped_alike()  # then they can save
        raise failure from error


class Stopwatch:
    """Times the stages of one step: `with watch("update"): ...`."""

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
        """The times and rates so far. `samples` and `tokens` count those of all ranks."""
        total = time.perf_counter() - self.start
        rates = {"time/samples_per_second": samples / total, "time/tokens_per_second": tokens / total}
        return {**self.seconds, "time/total": total, **rates}
