"""How large a run's checkpoints and exports will be, read off twins of its models that have no weights."""

from collections.abc import Mapping
from typing import NamedTuple

from coati.config import TrainConfig
from coati.models import Critic, Model, Source, Tuning
from coati.models.towers import restore_towers
from coati.planner.shape import PlannedModel
from coati.strategies.precision import DTYPES

CHECKPOINT_BYTES = 12  # for each trained parameter: its fp32 master, and Adam's two moments


class SavedSizes(NamedTuple):
    """In bytes, and of the weights alone."""

    checkpoint: int
    exports: list[int]  # of each trained model, with the run's own first


def saved_sizes(
    models: Mapping[str, Model], sources: Mapping[str, Source], tunings: Mapping[str, Tuning], config: TrainConfig
) -> SavedSizes:
    """All three mappings are by role. Only the models that are trained have a tuning."""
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
