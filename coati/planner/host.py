"""The memory of a host: how much there is, and what a run on its GPUs needs of it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from coati.models.origins import is_quantized
from coati.planner.shape import PlannedModel, Shape

PROCESS_BYTES = 2**31  # Python, torch and CUDA's libraries in each process: an allowance, not a measurement
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class HostMemory:
    """Bytes on one host, for all of its processes together."""

    offloaded: float
    vllm: float  # the engines' copies of the actor
    loading: float  # weights on their way from or to a file
    processes: float

    @property
    def total(self) -> float:
        return sum(vars(self).values())

    @property
    def least(self) -> float:
        """Without the allowance. A run cannot fit in less."""
        return self.total - self.processes


def loading_bytes(model: PlannedModel, shape: Shape, ranks: int, readers: int) -> float:
    """Each rank holds a tensor and its bytes, and the one that exports holds a block twice.

    A model that cannot be read a tensor at a time lies whole and in fp32 on each of the `readers`.
    """
    source, lora = model.source, model.tuning.lora
    changes_base = lora is not None and (lora.use_dora or lora.init_lora_weights not in (True, "gaussian"))
    if source.origin is None or source.state_dict or is_quantized(source.config) or changes_base:
        return 4 * shape.parameters * readers
    largest = max(shape.block.widest, shape.head, shape.weights.largest)
    return 8 * (ranks * largest + shape.weights.block)


def host_memory() -> int:
    """The bytes that this process's host has, or fewer if a container or a Slurm job limits it."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # without a limit, it is missing or says "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files() -> list[Path]:
    """Those of this process's control group and of all groups above it, in both versions of cgroups."""
    files = []
    with suppress(OSError):
        for _, controllers, group in (
            line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()
        ):
            root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
            if controllers in ("", "memory"):
                files += [root / folder.relative_to("/") / name for folder in (Path(group), *Path(group).parents)]
    return files
