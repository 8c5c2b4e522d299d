"""Training on the policy's own samples."""

from dataclasses import dataclass
from typing import Any, Literal

from coati.config.agents import EnvironmentOptions
from coati.config.common import SCHEDULES, WIDTHS, LoadedModel, Location, TrainConfig
from coati.config.data import BUILT_IN, DATA, Dataset
from coati.config.objectives import ALGORITHMS, GroupOptions, ObjectiveOptions
from coati.config.options import option
from coati.config.placement import PlacementOptions
from coati.config.rewards import RewardOptions
from coati.config.sampling import SamplingConfig
from coati.config.tasks import PROMPT_ORDERS, TaskOptions
from coati.errors import UserError

KL_COEF = 0.05
MAX_KL = 100.0
NUM_EPISODES = 40
_KL_HELP = "the penalty for each nat of KL from the starting policy; 0 also turns --max_kl off"
_PASSES = "passes over an episode's samples"


def usual_max_kl(reply_length: float) -> float:
    """KL adds up over a reply's tokens, so healthy replies of thousands of tokens would pass a fixed limit."""
    return MAX_KL * max(1, reply_length / 128)


@dataclass(frozen=True, kw_only=True)
class RLConfig(
    TaskOptions, ObjectiveOptions, PlacementOptions, SamplingConfig, EnvironmentOptions, RewardOptions, TrainConfig
):
    lr_scheduler: str = option("constant", "how the rate decays after the warm-up", choices=SCHEDULES)
    prompt_dataset: Dataset | None = option(None, f"{DATA}; {BUILT_IN} is the built-in task")
    prompt_order: str = option(
        "shuffled",
        "file keeps the rows' order; adaptive, in GRPO, draws a prompt less often while its groups are tied",
        choices=PROMPT_ORDERS,
    )
    max_input_len: int | None = option(None, "a longer prompt loses its oldest text (default: cut none)", least=1)
    max_seq_len: int | None = option(None, "most tokens in a prompt and its reply, or all its turns, together", least=2)
    loss_divisor: int | None = option(
        None, "the constant of --loss_weighting constant (default: --max_new_tokens if you set it, else 128)", least=1
    )

    normalize_rewards: bool | None = option(
        None, "standardize each task's rewards by their running mean and deviation (default: with several tasks)"
    )
    reward_scale: float = option(1.0, "multiply rewards by this, after --normalize_rewards", above=0)
    reward_clip: float | None = option(None, "clip rewards to plus or minus this, after --reward_scale", above=0)
    missing_eos_penalty: float = option(0.0, "subtract this from the score of a reply that was cut off", least=0)
    log_samples: int | Literal["all"] = option(
        8, "lines of samples.jsonl for each episode and evaluation, or all", least=0
    )

    num_episodes: int | None = option(None, "cycles of sampling and updating (default: 40, or --max_epochs)", least=1)
    max_epochs: int | None = option(
        None, "passes over the prompts; with --num_episodes too, the shorter counts", least=1
    )
    num_collect_steps: int = option(1, "experience batches in an episode", least=1)
    experience_batch_size: int = option(32, "samples in an experience batch, for each rank", least=1)
    num_update_steps: int = option(2, _PASSES, least=1)
    train_batch_size: int = option(16, "samples in an optimizer step, for each rank", least=1)

    kl_coef: float | None = option(None, f"{_KL_HELP} (default: 0.05, or 0 in GRPO's variants)", least=0)
    reference: bool | None = option(
        None, "hold the starting policy and log the KL from it (default: if --kl_coef is above 0)"
    )
    kl_target: float | None = option(None, "adapt the penalty toward this KL, in nats a sequence", above=0)
    kl_horizon: int = option(2000, "the penalty adapts by about a fifth over this many samples", least=1)
    max_kl: float | None = option(
        None, "stop once KL is above this, in nats a sequence (default: 100, and more past 128 tokens)", above=0
    )

    pretrain_dataset: Dataset | None = option(None, "text or SFT rows whose loss is mixed into the policy's")
    ptx_coef: float = option(0.1, "the share of the loss that comes from --pretrain_dataset", least=0, most=1)
    ptx_batch_size: int = option(4, "rows of --pretrain_dataset in an optimizer step, for each rank", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference is False and self.defaults()["reference"]:
            raise UserError(
                "--reference False leaves nothing to measure KL from. Set --kl_coef 0 too, or leave it out."
            )

    def preset(self) -> dict[str, Any]:
        """The defaults in which this algorithm differs from the others."""
        return {}

    def defaults(self) -> dict[str, Any]:
        defaults = super().defaults() | {"kl_coef": KL_COEF, "max_kl": MAX_KL} | self.preset()
        defaults["reference"] = (defaults["kl_coef"] if self.kl_coef is None else self.kl_coef) > 0
        defaults["normalize_rewards"] = len(self.listed_tasks()) > 1  # or the widest scale would drown the others
        if self.max_epochs is None:  # otherwise the number of prompts decides
            defaults["num_episodes"] = NUM_EPISODES
        return defaults


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RLConfig):
    """Improve a policy against a reward, with PPO."""

    critic_lr: float | None = option(
        None, "the critic's peak learning rate (default: --lr, or 5 times the automatic one)", least=0
    )
    gamma: float = option(1.0, "the discount for each token", least=0, most=1)
    gae_lambda: float = option(0.95, "GAE's trade of variance for bias", least=0, most=1)
    whiten_advantages: bool = option(True, "standardize advantages over each episode")
    value_clip_range: float = option(0.2, "how far a value may move from the episode's estimate", above=0)


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(GroupOptions, RLConfig):
    """Improve a policy by comparing its replies to each prompt, with no critic."""

    algorithm: str = option("grpo", "sets several choices at once; a flag of your own wins", choices=tuple(ALGORITHMS))
    dynamic_sampling: bool | None = option(None, "replace groups with equal rewards by those of new prompts")
    max_resamples: int = option(
        4, "rounds of --dynamic_sampling in an episode; groups that are still tied stay", least=1
    )
    num_update_steps: int = option(1, _PASSES, least=1)

    def preset(self) -> dict[str, Any]:
        return {"dynamic_sampling": False} | ALGORITHMS[self.algorithm]


@dataclass(frozen=True, kw_only=True)
class DistillConfig(GroupOptions, RLConfig):
    """Teach a policy what a teacher model would write, on the policy's own samples."""

    teacher: Location | LoadedModel | None = option(None, "the model to learn from; it must have the same vocabulary")
    teacher_coef: float = option(1.0, "the weight of the KL from the teacher, beside a reward's advantage", above=0)
    distill_loss: str | None = option(
        None,
        "the KL over the whole vocabulary (the default), or its estimate from the sampled tokens",
        choices=("full", "sampled"),
    )
    teacher_quantize: str | None = option(
        None, "hold the teacher's weights in fewer bits (default: --quantize)", choices=WIDTHS
    )
    group_size: int = option(1, "samples for each prompt; with 1, a reward is compared with the episode's", least=1)
    kl_coef: float | None = option(None, f"{_KL_HELP} (default: 0)", least=0)
    num_update_steps: int = option(1, _PASSES, least=1)

    def preset(self) -> dict[str, Any]:
        return {"kl_coef": 0.0}
