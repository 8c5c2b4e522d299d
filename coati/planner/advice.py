"""The cheapest flags under which a run fits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from coati.errors import UserError
from coati.planner.plan import Flags, Plan, TrainingJob, estimate

LORA_RANK = 8
FEWEST_TOKENS = 256  # smaller passes leave a GPU idle, and save little


def fitted(job: TrainingJob, flags: Flags) -> Plan:
    """Where --micro_batch_tokens is left open, the usual budget gives way to the largest smaller one that fits."""
    usual = estimate(job, flags)
    budgets = [] if usual.fits or flags.micro_batch_tokens else _smaller_budgets(usual)
    smaller = (estimate(job, replace(flags, micro_batch_tokens=budget)) for budget in budgets)
    return next((plan for plan in smaller if plan.fits), usual)


def suggestions(plan: Plan) -> list[Plan]:
    """The cheapest plan that fits; and if that one offloads the optimizer, also the cheapest that does not."""
    found: list[Plan] = []
    for other in alternatives(plan):
        if other.fits and not (found and other.flags.offload):
            found.append(other)
            if other.flags.offload == plan.flags.offload:
                break
    return found


def alternatives(plan: Plan) -> Iterator[Plan]:
    """Cheapest first: a flag changes only once no choice of the cheaper ones is left."""
    choices = {name: dict.fromkeys([getattr(plan.flags, name), *values]) for name, values in _choices(plan).items()}
    for values in product(*choices.values()):
        flags = replace(plan.flags, **dict(zip(choices, values, strict=True)))
        if flags.lora_rank or not flags.quantize:
            with suppress(UserError):  # flags that do not go together
                yield estimate(plan.job, flags)


def _choices(plan: Plan) -> dict[str, list[Any]]:
    """Dearest first. The first four change the result, and the others only the speed."""
    flags, job = plan.flags, plan.job
    frozen, several = [model for model in job.models if not model.trained], job.world.size > 1
    return {
        "quantize": _narrower(flags.quantize),
        "lora_rank": [flags.lora_rank or LORA_RANK],
        "rm_quantize": _narrower(flags.rm_quantize) * any(model.role == "scorer" for model in frozen),
        "precision": ["bf16"] * (flags.precision == "fp32"),
        "offload": [True],
        "frozen_models": (["shard"] * several + ["offload"]) * bool(frozen),
        "generation": ["auto"] * (flags.generation == "copy"),
        "strategy": ["fsdp"] if several else ["ddp"] * (flags.strategy not in ("naive", "ddp")),
        "grad_checkpoint": [True],
        "micro_batch_tokens": _smaller_budgets(plan),
    }


def _smaller_budgets(plan: Plan) -> list[int]:
    budget, least = plan.flags.micro_batch_tokens or 0, max(FEWEST_TOKENS, plan.job.rows.group * plan.job.rows.length)
    return [max(least, budget >> halvings) for halvings in range(1, 6) if least < budget]


def _narrower(width: str | None) -> list[str]:
    return ["4bit"] if width else ["8bit", "4bit"]


def changes(before: Flags, after: Flags) -> list[str]:
    """As words of a command line."""
    changed = {name: value for name, value in vars(after).items() if value != getattr(before, name)}
    return [word for name, value in changed.items() for word in (f"--{name}", str(value))[: 1 if value is True else 2]]
