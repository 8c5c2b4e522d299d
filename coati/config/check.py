"""An RL command's settings, for a trial without training."""

from dataclasses import dataclass

from coati.config.options import option
from coati.config.rl import GRPOConfig, PPOConfig


@dataclass(frozen=True, kw_only=True)
class CheckConfig(GRPOConfig, PPOConfig):
    """Try the flags of `coati ppo` or `coati grpo` on a few samples, without training, and say what looks wrong."""

    num_prompts: int = option(4, "prompts to play, each --group_size times", least=1)
    num_transcripts: int = option(3, "samples to show, from the best to the worst", least=0)
