"""A run's settings as they are stored, and which of them may change when it is resumed."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from coati.config.common import LoadedModel
from coati.config.options import Options
from coati.config.secrets import without_secrets
from coati.config.tasks import Task

# These say where things are kept and what is reported, and not what is computed. Rows are compared by their content.
_FREE = {
    *("strategy", "offload", "frozen_models", "generation", "grad_checkpoint", "micro_batch_tokens", "compile"),
    *("save_path", "overwrite", "resume", "save_minutes", "save_every", "keep_checkpoints", "need_optim_ckpt"),
    *("log_with", "use_wandb", "log_interval", "eval_every", "eval_dataset", "trust_remote_code", "plugin"),
    *("dataset", "prompt_dataset", "pretrain_dataset", "skip_bad_rows", "encoding", "distributed_timeout"),
    *("placement", "max_restarts", "rollout", "rollout_gpus", "rollout_memory", "tensor_parallel", "overlap"),
    *("reward_url", "reward_timeout", "reward_retries", "tool_timeout", "judge_url", "judge_concurrency"),
    *("eval_start", "export_dtype", "log_samples", "image_root", "agent_timeout", "agent_patience"),
}
_ENDINGS = {"num_episodes", "max_steps", "max_epochs", "max_kl"}  # a resumed run may go further
_BATCHES = (
    ("batch_size", "accumulation_steps"),
    ("experience_batch_size", "num_collect_steps"),
    ("train_batch_size",),
    ("ptx_batch_size",),
)

Settings = Mapping[str, Any]


def settings_of(config: Options) -> dict[str, Any]:
    """A config as JSON values, for run.json and checkpoints."""
    return {setting.name: _stored(getattr(config, setting.name), not setting.repr) for setting in fields(config)}


def _stored(value: Any, is_secret: bool) -> Any:
    """Rows, models and functions that were passed from Python are only named, and a URL loses what may be a secret."""
    if isinstance(value, LoadedModel):
        given = getattr(value, "settings", {}).get("pretrain", value)  # of a `coati.models.Model`
        return os.fspath(given) if isinstance(given, str | os.PathLike) else "<loaded model>"
    if isinstance(value, Task):
        return {name: setting for name, setting in settings_of(value).items() if setting is not None}
    if isinstance(value, tuple) and all(
        isinstance(item, str | int | float | LoadedModel | Task) or callable(item) for item in value
    ):
        return [_stored(item, is_secret) for item in value]
    if isinstance(value, str) and (is_secret or re.match(r"\w+://", value)):
        return without_secrets(value, keep_path=not is_secret)
    return value if isinstance(value, str | int | float | None) else f"<{getattr(value, '__name__', 'rows')}>"


def batch_ranks(now: Settings, before: Settings, ranks: int, ranks_before: int) -> int:
    """How many ranks the batch flags count for. Unchanged flags keep the global batch, on any number of ranks."""
    return ranks_before if all(now.get(name) == before.get(name) for names in _BATCHES for name in names) else ranks


def conflicts(now: Settings, before: Settings, ranks: int, ranks_before: int) -> list[str]:
    """A phrase for each setting that has changed and must not. Only settings that both sides have are compared."""
    found, batch_flags = [], {name for names in _BATCHES for name in names}
    found += _task_conflicts(now.get("tasks", []), before.get("tasks", []))
    for name in sorted(now.keys() & before.keys() - _FREE - _ENDINGS - batch_flags - {"tasks"}):
        if not _same(now[name], before[name]):
            found.append(f"--{name} is {_shown(now[name])}, but was {_shown(before[name])}")
    for names in _BATCHES:
        if names[0] in now and (names[0] != "ptx_batch_size" or now["pretrain_dataset"]):
            new, old = (math.prod(settings[name] for name in names) for settings in (now, before))
            if new * ranks != old * ranks_before:
                flags = " times ".join(f"--{name}" for name in names)
                found.append(f"{flags} is {new * ranks} over all ranks, but was {old * ranks_before}")
    return found


def _task_conflicts(now: Sequence[Settings], before: Sequence[Settings]) -> list[str]:
    names, names_before = ([task["name"] for task in tasks] for tasks in (now, before))
    if names != names_before:
        return [f"--tasks are {_shown(names)}, but were {_shown(names_before)}"]
    return [
        f"in --tasks, {new['name']} has {name} {_shown(new.get(name))}, but had {_shown(old.get(name))}"
        for new, old in zip(now, before, strict=True)
        for name in sorted((new.keys() | old.keys()) - _FREE)
        if not _same(new.get(name), old.get(name))
    ]


def ends_alike(now: Settings, before: Settings) -> bool:
    """Whether two runs end at the same point. Episodes that are still open will follow from --max_epochs."""
    names = _ENDINGS - {"num_episodes"} if now.get("num_episodes") is None else _ENDINGS
    return all(now.get(name) == before.get(name) for name in names)


def _same(new: Any, old: Any) -> bool:
    are_paths = all(isinstance(value, str) and os.path.exists(value) for value in (new, old))
    return new == old or (are_paths and os.path.samefile(new, old))


def _shown(value: Any) -> str:
    return "not set" if value is None else value if isinstance(value, str) else json.dumps(value)
