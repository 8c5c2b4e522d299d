"""Each command's config, and what it prints on stdout."""

import shlex
import textwrap
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import coati
from coati.cli import after, bench, check, data, experiments, plan, serving
from coati.cli.command import Command

SHOWN_REPLIES = 5
COLUMN = 56


def _demo(config: coati.DemoConfig) -> str:
    result = coati.demo(config)
    lines = ["", f"  {'BEFORE PPO':{COLUMN}} | AFTER PPO"]
    for prompt, *replies in result.replies[:SHOWN_REPLIES]:
        columns = (textwrap.wrap(_printable(reply), COLUMN) for reply in replies)
        lines += ["", prompt, *(f"  {old:{COLUMN}} | {new}" for old, new in zip_longest(*columns, fillvalue=""))]
    lines += ["", f"{'On held-out prompts':44}{'before':>8}{'after':>8}"]
    for key, name, style, digits in (
        ("helpful", "success (a rule that PPO never saw)", ".1%", 4),
        ("well_formed", "well-formed", ".1%", 4),
        ("reward", "reward", ".2f", 2),
        ("kl", "KL from the SFT model, nats a reply", ".2f", 2),
    ):
        before = round(result.before[key], digits) + 0.0  # or -0.001 would print as -0.00
        lines.append(f"  {name:42}{before:>8{style}}{result.after[key]:>8{style}}")
    chat = shlex.join(["coati", "chat", "--pretrain", str(result.path / "ppo"), "--input", result.replies[0][0]])
    return "\n".join([*lines, "", f"Try it: {chat}"])


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _score(config: coati.ScoreConfig) -> str:
    from coati.runs import json_line

    return "\n".join(map(json_line, coati.score(config)))


def _chat(config: coati.ChatConfig) -> None:
    from coati.tools.chat import talk

    talk(config)


def _recipe(name: str) -> Callable[[Any], None]:
    def run(config: Any) -> None:
        getattr(coati, name)(config)

    return run


COMMANDS = {
    "demo": Command(coati.DemoConfig, _demo),
    "sft": Command(coati.SFTConfig, _recipe("train_sft")),
    "reward": Command(coati.RewardConfig, _recipe("train_reward_model")),
    "ppo": Command(coati.PPOConfig, _recipe("train_ppo")),
    "dpo": Command(coati.DPOConfig, _recipe("train_dpo")),
    "kto": Command(coati.KTOConfig, _recipe("train_kto")),
    "grpo": Command(coati.GRPOConfig, _recipe("train_grpo")),
    "distill": Command(coati.DistillConfig, _recipe("train_distill")),
    "score": Command(coati.ScoreConfig, _score),
    "chat": Command(coati.ChatConfig, _chat),
    **after.COMMANDS,
    **check.COMMANDS,
    **plan.COMMANDS,
    **data.COMMANDS,
    **serving.COMMANDS,
    **bench.COMMANDS,
    **experiments.COMMANDS,
}
