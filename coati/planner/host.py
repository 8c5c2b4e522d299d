"""What a run needs of its host: memory, and disk for its checkpoints and exports."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from coati.config import TrainConfig
from coati.models import Critic, Model, Source, Tuning
from coati.models.origins import is_quantized
from coati.models.towers import restore_towers
from coati.planner.shape import PlannedModel, Shape
from coati.strategies.precision import DTYPES

PROCESS_BYTES = 2**31  # Python, torch and CUDA's libraries in each process: an allowance, not a measurement
_CGROUPS = Path("/sys/fs/cgroup")
CHECKPOINT_BYTES = 12  # for each trained parameter: its fp32 master, and Adam's two moments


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
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
            if controllers in ("", "memory"):
                files += [root / folder.relative_to("/") / name for folder in (Path(group), *Path(group).parents)]
    return files


class SavedSizes(NamedTuple):
    """In bytes, and of the weights alone."""

    checkpoint: int
    exports: list[int]  # of each trained model, with the run's own first


def saved_sizes(
    models: Mapping[str, Model], sources: Mapping[str, Source], tunings: Mapping[str, Tuning], config: TrainConfig
) -> SavedSizes:
    """Read the sizes off twins of the models that have no weights. All is by role; only trained ones have a tuning."""
    checkpoint, exports, value_bytes = 0, [], DTYPES[config.export_dtype].itemsize
    for role, tuning in tunings.items():
        source, is_critic = sources[role], isinstance(models[role], Critic)
        kind = "critic" if is_critic else "scorer" if source.classifies else "actor"
        shape = PlannedModel(role, source, kind, True, tuning).shape(tuning.lora_rank, None)  # type: ignore[arg-type]
        trained = sum(shape.weights.tensors)
        whole = shape.parameters if is_critic else _parameters_with_towers(source)
        size = whole * value_bytes
        if shape.adapted and not is_critic:  # the adapter is kept in fp32, and so is a base that exists nowhere else
            has_own_base = source.altered or (source.adapter is not None and not tuning.continues(source))
            size += 4 * (trained + whole * has_own_base)
        checkpoint += CHECKPOINT_BYTES * trained
        exports.append(size)
    return SavedSizes(checkpoint, exports)


def _parameters_with_towers(source: Source) -> int:
    model = source.empty_model()
    restore_towers(model)
    return sum(weight.numel() for weight in model.parameters())
