"""A sweep's YAML file -> its runs: variants x grid x seeds."""

import difflib
import hashlib
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from coati.config.files import flag_names, read_yaml
from coati.config.secrets import may_hold_secret, without_secrets
from coati.errors import UserError, written

Settings = dict[str, str | list[str]]

MOST_RUNS = 10_000
MOST_GRID_FLAGS = 100
MOST_FLAG_BYTES = 3 * 10**7  # over all runs

_SECTIONS = {
    "command": (str, "command: ppo"),
    "settings": (dict, "settings: {lr: 1e-5}"),
    "variants": (dict, "variants: {lora: {lora_rank: 8}}"),
    "grid": (dict, "grid: {lr: [1e-5, 3e-5]}"),
    "seeds": (list, "seeds: [0, 1, 2]"),
    "at_least": (dict, "at_least: {reward: 0.5}"),
    "at_most": (dict, "at_most: {kl: 20}"),
}
_TAKEN = {
    "seed": "List it under `seeds`",
    "save_path": "Give `coati sweep` a --save_path",
    **dict.fromkeys(("resume", "overwrite"), "Leave it out: a sweep always resumes"),
    "config": "Put that file's flags under `settings`",
}


@dataclass(frozen=True)
class Trial:
    """One run to make."""

    variant: str  # what it shares with its other seeds
    seed: int
    arguments: list[str]  # for `coati`
    processes: int
    undisguised_variant: str  # with any secret of a URL in it

    @property
    def name(self) -> str:
        return f"{self.variant}_seed-{self.seed}"


@dataclass(frozen=True)
class Suite:
    name: str
    trials: list[Trial]
    at_least: dict[str, float]
    at_most: dict[str, float]


def read_suite(file: str | Path) -> Suite:
    try:
        sections = _sections(Path(file))
        bounds = (_bounds(sections.get(name, {}), name) for name in ("at_least", "at_most"))
        return Suite(_as_name(Path(file).stem), _trials(sections), *bounds)
    except UserError as error:
        raise UserError(f"{file}: {written(error)}") from None


def _sections(file: Path) -> dict[str, Any]:
    loaded = read_yaml(file, yaml.BaseLoader, "it", "a YAML file")  # every value stays text, as a flag's is
    if not isinstance(loaded, dict):
        raise UserError(f"must have the sections {', '.join(_SECTIONS)}; all but the first are optional.")
    for name, value in loaded.items():
        if name not in _SECTIONS:
            close = difflib.get_close_matches(name, _SECTIONS, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Use {', '.join(_SECTIONS)}; flags go under `settings`."
            raise UserError(f"`{name}` is no section of a sweep. {hint}")
        kind, example = _SECTIONS[name]
        if not isinstance(value, kind) or (not value and kind is not dict):
            raise UserError(f"`{name}` must look like `{example}`.")
    if not re.fullmatch(r"\w+", loaded.get("command", "")):
        raise UserError("does not name its trainer. Add a line such as `command: ppo`.")
    return loaded


def _trials(sections: dict[str, Any]) -> list[Trial]:
    command, shared = sections["command"], _settings(sections.get("settings", {}), "settings")
    variants = {name: _settings(given, f"variants: {name}") for name, given in sections.get("variants", {}).items()}
    seeds = [_whole(seed, "seeds", 0) for seed in sections.get("seeds", ["0"])]
    points = _points(sections.get("grid", {}), len(seeds) * max(1, len(variants)))
    trials, size = [], 0
    for (name, overrides), point in product((variants or {"": {}}).items(), points):
        if both := overrides.keys() & point.keys():
            raise UserError(f"`{min(both)}` is in both `grid` and the variant `{name}`. Keep one.")
        merged = shared | overrides | point
        settings = {flag: value for flag, value in merged.items() if value not in ("", "~", "null")}
        processes = _whole(settings.pop("processes", "1"), "processes", 1)
        if "log_with" in settings:
            settings["log_with"] = ",".join(_listed(settings["log_with"]))
        flags = [f"--{flag}={item}" for flag, value in settings.items() for item in _listed(value)]
        if (size := size + len(seeds) * sum(map(len, flags))) > MOST_FLAG_BYTES:
            raise UserError(f"its runs' flags take more than {MOST_FLAG_BYTES:,} bytes together. Split the sweep.")
        variant, plain = (_variant(name, values) or command for values in (_disguised(point), point))
        trials += [Trial(variant, seed, [command, *flags, f"--seed={seed}"], processes, plain) for seed in seeds]
    [(name, count)] = Counter(trial.name.lower() for trial in trials).most_common(1)
    if count > 1:
        raise UserError(f"the run {name} comes {count} times. List each seed and each value once.")
    return trials


def _variant(name: str, point: Settings) -> str:
    words = [name] * bool(name) + [f"{flag}-{'+'.join(_listed(value))}" for flag, value in point.items()]
    return "_".join(map(_as_name, words))


def _disguised(point: Settings) -> Settings:
    """A server's URL is named by its host and a short hash. That leaves the password out, which could be guessed."""

    def name_of(url: str) -> str:
        digest = hashlib.sha256(url.rpartition("@")[2].encode()).hexdigest()[:6]
        return f"{without_secrets(url).rpartition('/')[2]}-{digest}" if may_hold_secret(url) else url

    urls = point.keys() & {"reward_url", "judge_url", "mcp_server"}
    return point | {flag: list(map(name_of, _listed(point[flag]))) for flag in urls}


def _points(grid: dict[str, Any], runs_per_point: int) -> list[Settings]:
    for flag, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"`grid` must give `{flag}` a list of values, as in `[1, 2]`.")
    if runs_per_point * math.prod(map(len, grid.values())) > MOST_RUNS:
        raise UserError(f"its variants, grid and seeds make more than {MOST_RUNS:,} runs. Split the sweep.")
    if len(grid) > MOST_GRID_FLAGS:
        raise UserError(f"`grid` has more than {MOST_GRID_FLAGS} flags. Put those with one value under `settings`.")
    return [_settings(dict(zip(grid, values, strict=True)), "grid") for values in product(*grid.values())]


def _settings(given: Any, where: str) -> Settings:
    if not isinstance(given or {}, dict):
        raise UserError(f"`{where}` must map flags to values, as in `lr: 1e-5`.")
    settings = {flag: given[key] for flag, key in flag_names(given or {}, f"`{where}`").items()}
    for flag, value in settings.items():
        if flag in _TAKEN:
            raise UserError(f"`{where}` sets `{flag}`, which is the sweep's to set. {_TAKEN[flag]}.")
        if not all(isinstance(item, str) and "\0" not in item for item in _listed(value)):
            raise UserError(f"`{where}` must give `{flag}` a plain value.")
    return settings


def _bounds(given: dict[str, Any], where: str) -> dict[str, float]:
    with suppress(TypeError, ValueError):
        if all(math.isfinite(float(value)) for value in given.values()):
            return {key: float(value) for key, value in given.items()}
    raise UserError(f"`{where}` must map metrics to numbers, as in `{_SECTIONS[where][1]}`.")


def _whole(text: Any, where: str, least: int) -> int:
    if not isinstance(text, str) or not re.fullmatch(r"\d{1,20}", text) or int(text) < least:
        raise UserError(f"`{where}` has {text!r}, but needs a whole number from {least} up.")
    return int(text)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_name(text: str) -> str:
    """Safe in a path and in a Slurm directive. Text that had to change gets a hash, so that it stays distinct."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).replace(".before-", "-")[-40:].lstrip(".-")
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")
