"""Where rewards come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coati.config.common import FAMILY, LABEL, REWARD_MODEL, WIDTHS, LoadedModel, Location
from coati.config.options import Options, option, secret

RewardFunction = Callable[..., Sequence[float | None]]


@dataclass(frozen=True, kw_only=True)
class RewardOptions(Options):
    rm_path: Location | LoadedModel | Sequence[Location | LoadedModel] | None = option(
        None, f"{REWARD_MODEL}; several rewards add up"
    )
    rm_label: str | Sequence[str] | None = option(None, LABEL)
    rm_pretrain: Location | LoadedModel | None = option(
        None, "the model under a state-dict --rm_path; alone, under a random head"
    )
    rm_model: str | None = option(None, f"the reward model's family: {FAMILY}")
    rm_max_len: int | None = option(
        None, "cut what reward models read to this many tokens (default: as in their training)", least=2
    )
    rm_quantize: str | None = option(None, "hold the reward models' weights in fewer bits", choices=WIDTHS)
    reward_fn: str | RewardFunction | Sequence[str | RewardFunction] | None = option(
        None, "exact_match, final_number, math_answer, or FILE.py:NAME of fn(prompts, completions, **columns)"
    )
    reward_url: str | Sequence[str] | None = secret(
        "a reward server: `coati serve`, or any that OpenRLHF can use; env:NAME reads the URL from that variable"
    )
    judge_url: str | None = secret(
        "the base URL of an OpenAI-compatible judge, whose key is COATI_JUDGE_KEY; env:NAME reads it from that variable"
    )
    judge_model: str | None = option(None, "the name by which --judge_url knows the judge")
    judge_rubric: Location | None = option(
        None, "a text file that says what the judge should reward (default: how well a reply serves the prompt)"
    )
    judge_concurrency: int | None = option(
        None, "most calls to a judge at a time, over all ranks (default: 8)", least=1
    )
    judge_temperature: float | None = option(None, "the judge's temperature (default: its server's)", least=0)
    reward_timeout: float | None = option(
        None,
        "seconds that a reward function may take, or a server stay silent (default: 600, or 180 with only servers)",
        above=0,
        most=86400,
    )
    reward_retries: int = option(4, "further tries when a reward server or a judge is down or busy", least=0)
    reward_weights: float | Sequence[float] | None = option(
        None, "one for each reward: first the models, then the functions, the URLs and the judge (default: all 1)"
    )
