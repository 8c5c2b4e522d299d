"""A training command's settings, for a trial or a memory plan that trains nothing."""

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
    images: int | None = option(
        None, "images in each row (default: 1 with --train_vision or --max_image_pixels, else none)", least=0
    )
    image_side: int = option(1024, "pixels on a side of each, before the processor scales it", least=1, most=8000)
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


@dataclass(frozen=True, kw_only=True)
class CheckConfig(GRPOConfig, PPOConfig):
    """Try the flags of `coati ppo` or `coati grpo` on a few samples, without training, and say what looks wrong."""

    num_prompts: int = option(4, "prompts to play, each --group_size times", least=1)
    num_transcripts: int = option(3, "samples to show, from the best to the worst", least=0)
    audit: bool = option(True, "try each reward on reordered and changed samples, and estimate the run's cost")
