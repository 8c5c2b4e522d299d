"""Training on fixed rows."""

from dataclasses import dataclass
from typing import Any

from coati.config.common import STATE_DICT, Location, TrainConfig
from coati.config.data import BUILT_IN, DATA, Dataset
from coati.config.options import each, option
from coati.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(TrainConfig):
    dataset: Dataset | None = option(None, f"{DATA}; {BUILT_IN} is the built-in task")
    max_epochs: int | None = option(None, "passes over the data (default: 1, or what --max_steps needs)", least=1)
    max_steps: int | None = option(None, "stop after this many optimizer steps", least=1)
    batch_size: int = option(16, "rows (or pairs) for each rank", least=1)
    accumulation_steps: int = option(1, "batches in one optimizer step", least=1)
    max_len: int | None = option(None, "cut rows to this many tokens (default: cut none)", least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (weights := each(self.dataset_weights)) and not any(weights):
            raise UserError("All --dataset_weights are 0, which leaves nothing to train on. Raise one.")
        if self.dataset is not None:  # otherwise `fit` may still bring it
            self.weighted_sources()

    def weighted_sources(self) -> list[tuple[Dataset, float]]:
        """Each source with its weight. Without weights there are none, and all of --dataset is one source."""
        weights, sources = each(self.dataset_weights), each(self.dataset)
        if weights and len(weights) != len(sources):
            counts = f"--dataset_weights has {len(weights)} weights, but --dataset lists {len(sources)}"
            raise UserError(f"{counts}. Give a list of sources, and one weight for each.")
        return list(zip(sources, weights, strict=True)) if weights else []


@dataclass(frozen=True, kw_only=True)
class SFTConfig(SupervisedConfig):
    """Supervised fine-tuning on answers."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """Train a reward model on preference pairs."""

    loss_fn: str = option("log_sig", "two names for -log sigmoid(chosen - rejected)", choices=("log_sig", "log_exp"))
    test: bool = option(False, "a trial on 100 training and 10 evaluation rows")
    model_path: Location | None = option(None, f"a reward model's folder to go on from, or {STATE_DICT}")


@dataclass(frozen=True, kw_only=True)
class DPOConfig(SupervisedConfig):
    """Tune a language model on preference pairs, with no reward model."""

    loss_fn: str = option(
        "sigmoid",
        "DPO's own loss, IPO's squared one, or SimPO or ORPO, which have no reference",
        choices=("sigmoid", "ipo", "simpo", "orpo"),
    )
    beta: float | None = option(
        None, "how strongly the policy is held; in ORPO, the odds ratio's weight (default: 0.1; SimPO: 2)", above=0
    )
    label_smoothing: float = option(0.0, "the share of pairs that are taken to be labelled wrong", least=0, most=0.5)
    simpo_gamma: float = option(0.5, "SimPO: by how much the chosen answer's reward should lead", least=0)

    def defaults(self) -> dict[str, Any]:
        return {"beta": 2.0 if self.loss_fn == "simpo" else 0.1}


@dataclass(frozen=True, kw_only=True)
class KTOConfig(SupervisedConfig):
    """Tune a language model on answers with a thumbs-up or thumbs-down, with no pairs."""

    beta: float = option(0.1, "how strongly the policy is held to the model that it starts from", above=0)
    desirable_weight: float = option(1.0, "the weight of the loss on answers whose label is true", least=0)
    undesirable_weight: float = option(1.0, "the weight of the loss on answers whose label is false", least=0)
