"""The choices that make up an RL algorithm, and the names for common sets of them."""

from dataclasses import dataclass
from typing import Any

from coati.config.options import Options, option

CLIP_RANGE = 0.2

# How each differs from the defaults. None but GRPO has a KL term.
ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"kl_coef": 0.0, "clip_range_high": 0.28, "dynamic_sampling": True, "soft_length_penalty": 0.2},
    "dr_grpo": {"kl_coef": 0.0, "advantage_scale": "none", "loss_weighting": "constant"},
    "gspo": {"kl_coef": 0.0, "ratio": "reply", "clip_range": 3e-4, "clip_range_high": 4e-4, "loss_weighting": "reply"},
    "cispo": {"kl_coef": 0.0, "policy_loss": "cispo"},
    "reinforce_pp": {"kl_coef": 0.0, "advantage_scale": "none", "whiten_advantages": True},
}


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions(Options):
    policy_loss: str | None = option(
        None, "PPO's clipped loss (the default), or log-probs weighed by a capped ratio", choices=("clip", "cispo")
    )
    clip_range: float | None = option(None, "how far the probability ratio may move from 1 (default: 0.2)", above=0)
    clip_range_high: float | None = option(
        None, "how far the probability ratio may rise (default: --clip_range)", above=0
    )
    ratio_cap: float = option(5.0, "the largest ratio under --policy_loss cispo", least=1)
    ratio: str | None = option(
        None,
        "a probability ratio for each token (the default), or their geometric mean in a reply",
        choices=("token", "reply"),
    )
    loss_weighting: str | None = option(
        None,
        "tokens weigh alike (the default), or replies do, or the sum is divided by replies times --loss_divisor",
        choices=("token", "reply", "constant"),
    )
    entropy_coef: float = option(0.0, "the bonus for each nat of a token's entropy", least=0)
    mask_truncated_completions: bool = option(False, "leave replies that were cut off out of the policy's loss")
    soft_length_penalty: float | None = option(
        None, "the last share of a reply's limit, over which a penalty rises to 1 (default: 0)", least=0, most=1
    )
    normalize_each_reward: bool = option(False, "standardize each reward in its group, or episode, before the sum")
    importance_correction: str = option(
        "token_truncate",
        "what becomes of a token or a reply whose weight against another sampler is above --importance_cap",
        choices=("token_truncate", "token_mask", "reply_truncate", "reply_mask"),
    )

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {
            "policy_loss": "clip",
            "clip_range": CLIP_RANGE,
            "clip_range_high": float(self.clip_range or CLIP_RANGE),
            "ratio": "token",
            "loss_weighting": "token",
            "soft_length_penalty": 0.0,
        }


@dataclass(frozen=True, kw_only=True)
class GroupOptions(ObjectiveOptions):
    group_size: int = option(8, "samples for each prompt; the batch flags count samples", least=2)
    advantage: str = option(
        "group", "subtract the group's mean, or the others' mean (RLOO)", choices=("group", "leave_one_out")
    )
    advantage_scale: str | None = option(
        None,
        "divide advantages by the rewards' deviation in the group or the episode (default: group; RLOO: none)",
        choices=("group", "batch", "none"),
    )
    whiten_advantages: bool | None = option(
        None, "standardize the advantages over the episode's tokens, as a last step"
    )

    def defaults(self) -> dict[str, Any]:
        scale = "none" if self.advantage == "leave_one_out" else "batch" if self.normalize_each_reward else "group"
        return {"advantage_scale": scale, "whiten_advantages": False} | super().defaults()  # --algorithm wins
