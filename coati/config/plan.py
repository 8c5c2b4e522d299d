"""A training command's settings, with the machine that it is planned for."""

from dataclasses import dataclass, make_dataclass

from coati.config.common import TrainConfig
from coati.config.options import option
from coati.config.rl import DistillConfig, GRPOConfig, PPOConfig
from coati.config.supervised import DPOConfig, KTOConfig, RewardConfig, SFTConfig


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    gpus: int | None = option(None, "how many GPUs, over all hosts (default: those of this one, or 1)", least=1)
    gpu_memory: float | None = option(None, "GiB on each GPU (default: that of this host's first)", above=0)
    gpus_per_host: int = option(8, "how many GPUs share a host's memory", least=1)
    host_memory: float | None = option(None, "GiB on each host (default: this one's, if it has a GPU)", above=0)
    json: bool = option(False, "print JSON, with sizes in bytes")


def _planned(command: str, kind: type[TrainConfig]) -> type[TrainConfig]:
    about = {"__doc__": f"Memory on each GPU for `coati {command}` with these flags, and whether it fits."}
    return make_dataclass(kind.__name__, [], bases=(kind, PlanOptions), namespace=about, frozen=True, kw_only=True)


_TRAINERS = {
    "sft": SFTConfig,
    "reward": RewardConfig,
    "dpo": DPOConfig,
    "kto": KTOConfig,
    "ppo": PPOConfig,
    "grpo": GRPOConfig,
    "distill": DistillConfig,
}
PLAN_CONFIGS = {command: _planned(command, kind) for command, kind in _TRAINERS.items()}
