"""The model card. It is made to be shared, so it names files without their folders, and holds no samples or URLs."""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import try_to_load_from_cache

from coati.config.after import ExportConfig
from coati.config.options import could_be_hub_name, each
from coati.models import RewardNetwork
from coati.tools.export.trained import Trained
from coati.tools.report.runs import read_run

_METHODS = {"sft": "supervised fine-tuning", "reward": "reward modelling", "distill": "on-policy distillation"}
_FILES = ("dataset", "prompt_dataset", "eval_dataset", "teacher", "rm_path", "reward_fn", "tools", "environment")
_SETTINGS = (
    *("algorithm", "loss_fn", "lr", "lr_scheduler", "lora_rank", "max_epochs", "batch_size", "accumulation_steps"),
    *("experience_batch_size", "group_size", "beta", "kl_coef", "max_len", "max_new_tokens", "precision", "seed"),
)
_RESULTS = ("reward", "loss", "accuracy", "kl", "response_length", "eos_rate")


def card(trained: Trained, config: ExportConfig) -> str:
    record, name = trained.record, config.push_to_hub or Path(config.output).resolve().name
    task = "text-classification" if isinstance(trained.network, RewardNetwork) else "text-generation"
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": task, "tags": ["coati"]}
    about = f"Its weights are in {config.dtype}."
    if record:
        command, start = str(record["command"]), record.get("settings", {}).get("pretrain")
        header["tags"].append(command)
        header |= {"base_model": start} if _is_on_the_hub(start) else {}
        origin = f" from {_code(start if 'base_model' in header else _base_name(start))}" if start else ""
        method = _METHODS.get(command, re.sub(r"\W", "", command).upper())
        about = f"Trained{origin} by {method}, with coati. {about}"
    is_chat = task == "text-generation" and trained.network.source.tokenizer.chat_template
    text = '[{"role": "user", "content": "Hello"}]' if is_chat else '"Hello"'
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(name)}",
        about,
        f'```python\nfrom transformers import pipeline\n\nprint(pipeline("{task}", {json.dumps(name)})({text}))\n```',
        *(_history(trained) if record else ()),
    ]
    return "\n\n".join(parts) + "\n"


def _history(trained: Trained) -> Iterator[str]:
    lines = read_run(trained.run, "").metrics if trained.run else []
    step = trained.step or (int(lines[-1]["step"]) if lines else None)
    after = next((line for line in lines if line["step"] == step), {})
    before, settings = trained.record.get("start", {}).get("metrics", {}), trained.record.get("settings", {})
    if keys := [key for key in _RESULTS if f"eval/{key}" in after]:
        rows = [(key, _number(before.get(f"eval/{key}")), _number(after[f"eval/{key}"])) for key in keys]
        yield "## Held-out results"
        yield _table(("", "before", "after"), rows)
    values = {"steps": str(step or "")}
    values |= {name: ", ".join(_code(_base_name(path)) for path in each(settings.get(name))) for name in _FILES}
    values |= {name: _code(settings[name]) for name in _SETTINGS if settings.get(name) is not None}
    yield "## Training"
    yield _table(("setting", "value"), [(name, value) for name, value in values.items() if value])


def _is_on_the_hub(start: object) -> bool:
    """A relative path such as runs/sft looks like a name too, so only one that the hub's cache knows counts."""
    if not isinstance(start, str) or not could_be_hub_name(start) or os.path.exists(start):
        return False
    try:
        return isinstance(try_to_load_from_cache(start, "config.json"), str)
    except ValueError:  # no repository may have this name
        return False


def _base_name(location: object) -> str:
    return Path(str(location)).name


def _code(value: object) -> str:
    """Text that Markdown shows as it is."""
    return "`" + re.sub(r"[`|\s]", " ", str(value)) + "`"


def _number(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, int | float) and math.isfinite(value) else "-"


def _table(heads: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows))
