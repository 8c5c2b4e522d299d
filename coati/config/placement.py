"""Where an RL run generates, and where its models live."""

from dataclasses import dataclass, fields, replace
from typing import Any

import yaml

from coati.config.common import Location
from coati.config.files import read_yaml
from coati.config.options import Options, option
from coati.errors import UserError

ROLES = ("actor", "critic", "reference", "teacher", "reward", "rollout")


@dataclass(frozen=True, kw_only=True)
class PlacementOptions(Options):
    rollout: str = option("native", "what generates the replies", choices=("native", "vllm"))
    rollout_gpus: tuple[int, ...] = option((), "generate on these GPUs of each host, which no rank uses", least=0)
    tensor_parallel: int = option(1, "GPUs for each vLLM engine", least=1)
    rollout_memory: float | None = option(
        None, "the share of a GPU that vLLM takes (default: 0.3 beside the trainer, else 0.85)", above=0, most=1
    )
    overlap: bool = option(False, "generate the next episode during the update, with weights one episode old")
    importance_cap: float = option(2.0, "the largest weight that corrects for another sampler's log-probs", least=1)
    placement: Location | None = option(None, "a YAML file that places the models on a Ray cluster")
    max_restarts: int = option(0, "with --placement and --resume: how often a dead worker may restart the run", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, is_given in (("tensor_parallel", self.tensor_parallel > 1), ("rollout_memory", self.rollout_memory)):
            if is_given and self.rollout != "vllm":
                raise UserError(f"--{flag} is for vLLM. Add --rollout vllm, or leave it out.")
        if self.rollout_gpus and self.placement:
            raise UserError("--rollout_gpus does not go with --placement. Give `rollout` a group in that file.")
        if len(set(self.rollout_gpus)) < len(self.rollout_gpus) or len(self.rollout_gpus) % self.tensor_parallel:
            raise UserError("--rollout_gpus must be different GPUs, and a multiple of --tensor_parallel of them.")
        if self.max_restarts and not (self.placement and vars(self).get("resume") and vars(self).get("save_path")):
            raise UserError("--max_restarts needs --placement, --resume and --save_path. Give them, or leave it out.")

    def vllm_share(self, has_own_gpus: bool) -> float:
        return self.rollout_memory or (0.85 if has_own_gpus else 0.3)


@dataclass(frozen=True, kw_only=True)
class WorkerGroup:
    """Models that share their workers."""

    models: tuple[str, ...]
    nodes: int = 1
    gpus: int = 0  # on each node, with a worker for each
    cpu_workers: int = 0  # on each node, instead

    @property
    def name(self) -> str:
        return "+".join(self.models)

    @property
    def per_node(self) -> int:
        return self.gpus or self.cpu_workers

    @property
    def size(self) -> int:
        return self.nodes * self.per_node

    @property
    def generates_only(self) -> bool:
        return self.models == ("rollout",)


def read_placement(config: PlacementOptions, has_critic: bool) -> list[WorkerGroup]:
    """The actor's group comes first, and has every model that the file leaves out."""
    label = f"--placement {config.placement}"
    entries = read_yaml(config.placement or "", yaml.SafeLoader, label, "a YAML file, as in examples/ray")
    if not isinstance(entries, list):
        raise UserError(f"{label} must be a list of groups, such as `- {{models: [actor, reference], gpus: 4}}`.")
    groups = [_group(entry, f"{label}, group {number}") for number, entry in enumerate(entries, 1)]
    named = [model for group in groups for model in group.models]
    if "actor" not in named or len(set(named)) < len(named):
        raise UserError(f"{label} must name the actor, and no model twice.")
    unused = {"critic": not has_critic, "teacher": not hasattr(config, "teacher")}
    placed = []
    for group in sorted(groups, key=lambda group: "actor" not in group.models):
        others = [role for role in ROLES if role not in named and "actor" in group.models]
        models = tuple(model for model in (*group.models, *others) if not unused.get(model))
        if "rollout" in models and "actor" not in models and len(models) > 1:
            raise UserError(f"{label}: rollout must have a group of its own, or be in the actor's.")
        if "rollout" in models and group.per_node % config.tensor_parallel:
            problem = f"--tensor_parallel {config.tensor_parallel} does not divide the {group.per_node} workers"
            raise UserError(f"{label}: {problem} that rollout has on a node. Change one of them.")
        placed += [replace(group, models=models)] * bool(models)
    return placed


def _group(entry: Any, label: str) -> WorkerGroup:
    keys = [setting.name for setting in fields(WorkerGroup)]
    if not isinstance(entry, dict) or "models" not in entry or not entry.keys() <= set(keys):
        raise UserError(f"{label} must have `models`, and no key but {', '.join(keys)}.")
    models = entry["models"] if isinstance(entry["models"], list) else [entry["models"]]
    if not models or not all(model in ROLES for model in models):
        raise UserError(f"{label}: `models` must be some of {', '.join(ROLES)}.")
    sizes = {key: value for key, value in entry.items() if key != "models"}
    are_whole = all(type(size) is int and size > 0 for size in sizes.values())
    if not are_whole or ("gpus" in sizes) == ("cpu_workers" in sizes):
        raise UserError(f"{label} needs either `gpus` or `cpu_workers`, and its sizes must be whole and above 0.")
    return WorkerGroup(models=tuple(models), **sizes)
