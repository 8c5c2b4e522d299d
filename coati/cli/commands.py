"""Each command's config, and what it prints on stdout. The code that does the work is imported only when it runs."""

import json
import os
import shlex
import textwrap
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import zip_longest
from pkgutil import resolve_name
from typing import Any, NamedTuple

import coati
from coati.cli.data import print_rows
from coati.config.after import EvalConfig, ExportConfig, GenerateConfig
from coati.config.bench import BenchConfig
from coati.config.data import PreviewConfig
from coati.config.experiments import ReportConfig, SweepConfig
from coati.config.inference import ServeConfig
from coati.config.options import Options
from coati.config.trials import PLAN_CONFIGS, CheckConfig
from coati.distributed.terminal import print_result

SHOWN_REPLIES = 5
COLUMN = 56


class Command(NamedTuple):
    config: type[Options]
    run: Callable[..., Any]  # takes the config, and returns what to print
    has_result: bool = True  # False for a trainer, and for a command that writes to stdout itself
    starts_others: bool = False  # then `run` also gets the function that turns their arguments into a config


def _imported(name: str) -> Callable[..., Any]:
    """The function MODULE:NAME, imported on its first call."""
    return lambda *arguments: resolve_name(name)(*arguments)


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


def _generate(config: GenerateConfig) -> None:
    from tqdm import tqdm

    from coati.tools.generate import stream

    prints = config.output is None and os.environ.get("RANK", "0") == "0"
    with suppress(BrokenPipeError), closing(stream(config)) as batches:  # as with `| head`
        for rows in batches:
            if prints and rows:
                with tqdm.external_write_mode():
                    print_result("\n".join(map(json.dumps, rows)))  # in ASCII, which no terminal obeys


def _eval(config: EvalConfig) -> str:
    from coati.tools.evaluate.table import table

    result = coati.evaluate(config)
    return json.dumps(result) if config.json else table(result)


def _bench(config: BenchConfig) -> str:
    from coati.tools.bench import bench, table

    result = bench(config)
    return json.dumps(result) if config.json else table(result)


COMMANDS = {
    "demo": Command(coati.DemoConfig, _demo),
    "sft": Command(coati.SFTConfig, _imported("coati:train_sft"), has_result=False),
    "reward": Command(coati.RewardConfig, _imported("coati:train_reward_model"), has_result=False),
    "ppo": Command(coati.PPOConfig, _imported("coati:train_ppo"), has_result=False),
    "dpo": Command(coati.DPOConfig, _imported("coati:train_dpo"), has_result=False),
    "kto": Command(coati.KTOConfig, _imported("coati:train_kto"), has_result=False),
    "grpo": Command(coati.GRPOConfig, _imported("coati:train_grpo"), has_result=False),
    "distill": Command(coati.DistillConfig, _imported("coati:train_distill"), has_result=False),
    "score": Command(coati.ScoreConfig, _score),
    "chat": Command(coati.ChatConfig, _imported("coati.tools.chat:talk"), has_result=False),
    "generate": Command(GenerateConfig, _generate),
    "eval": Command(EvalConfig, _eval),
    "export": Command(ExportConfig, _imported("coati:export")),
    **dict.fromkeys(("check", "check ppo", "check grpo"), Command(CheckConfig, _imported("coati.tools.check:check"))),
    "plan": Command(PLAN_CONFIGS["ppo"], _imported("coati.tools.plan:describe")),
    **{f"plan {name}": Command(kind, _imported("coati.tools.plan:describe")) for name, kind in PLAN_CONFIGS.items()},
    "data": Command(PreviewConfig, print_rows, has_result=False),
    "serve": Command(ServeConfig, _imported("coati.tools.serve:serve")),
    "bench": Command(BenchConfig, _bench),
    "report": Command(ReportConfig, _imported("coati.tools.report:report")),
    "sweep": Command(SweepConfig, _imported("coati.tools.sweep:sweep"), starts_others=True),
}
