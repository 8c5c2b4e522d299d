"""Several tasks in one run, each with prompts, rewards and limits of its own."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from coati.config.agents import AGENTS, ANSWERERS, EnvironmentOptions
from coati.config.data import DATA, Dataset
from coati.config.options import Options, each, option, required
from coati.config.rewards import RewardOptions
from coati.errors import UserError, written

Config = TypeVar("Config", bound="TaskOptions")

DEFAULT_TASK = "default"  # the name of a run's only task, if it lists none
PROMPT_ORDERS = ("shuffled", "file", "adaptive")
_OF_THE_RUN = ("rm_pretrain", "rm_model", "rm_quantize")


@contextmanager
def naming_task(name: str | None) -> Iterator[None]:
    """Put the task's name in front of any mistake that the block finds."""
    try:
        yield
    except UserError as error:
        if name not in (None, DEFAULT_TASK) and not written(error).startswith("Task "):
            error.args = (f"Task {name}: {written(error)}",)
        raise


@dataclass(frozen=True, kw_only=True)
class Task(EnvironmentOptions, RewardOptions):
    """One of the tasks that a run mixes. Every setting that it leaves out comes from the run."""

    name: str = required("the task's name in metrics and messages")
    weight: float = option(1.0, "its share of an episode's groups is this over the sum of all weights", least=0)
    prompt_dataset: Dataset | None = option(None, DATA)
    prompt_order: str | None = option(None, "the order in which its prompts are drawn", choices=PROMPT_ORDERS)
    eval_dataset: Dataset | None = option(None, "held-out prompts")
    subset: str | None = option(None, "the configuration or sub-folder of a data set, or the sheet of a workbook")
    split: str | None = option(None, "the split of a data set or folder")
    columns: str | None = option(None, "coati's column names and yours, as in prompt=title,answer=meta.gold")
    encoding: str | None = option(None, "how text files without a byte-order mark are read")
    image_root: str | Path | None = option(None, "a folder in which images may lie, besides the data file's own")
    max_datasets_size: int | None = option(None, "use only this many prompts, from the start", least=1)
    max_input_len: int | None = option(None, "a longer prompt loses its oldest text", least=1)
    max_new_tokens: int | None = option(None, "most tokens in a reply", least=1)
    max_seq_len: int | None = option(None, "most tokens in a prompt and all that follows it", least=2)
    tool_timeout: float = option(None, "seconds for one call to a tool or an environment", above=0, most=86400)
    agent_timeout: float = option(None, "seconds for an agent's whole trajectory", above=0, most=10**6)
    reward_retries: int = option(None, "further tries when a reward server is down or busy", least=0)

    def __new__(cls, **given: Any) -> Any:
        with naming_task(given.get("name")):
            return super().__new__(cls, **given)

    def __post_init__(self) -> None:
        with naming_task(self.name):
            super().__post_init__()
            if not re.fullmatch(r"\w[\w.-]{0,63}", self.name) or self.name == DEFAULT_TASK:
                raise UserError(f"A task cannot be named {self.name!r:.80}. Use up to 64 letters, digits, _, . and -.")
            for name in _OF_THE_RUN:
                if getattr(self, name) is not None:
                    raise UserError(f"--{name} is the same for all tasks. Give it to the run.")

    def overrides(self) -> dict[str, Any]:
        """The run's settings that this task replaces."""
        given = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        given = {name: value for name, value in given.items() if value is not None and name not in ("name", "weight")}
        if self.has_environment:  # the two kinds exclude each other, so the task's kind replaces the run's
            given = {"environment": None, "environment_factory": None} | given
        if self.is_multi_turn:  # an agent excludes all else
            given = dict.fromkeys((*AGENTS, *ANSWERERS) if self.has_agent else AGENTS) | given
        return given


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    tasks: tuple[Task, ...] = option(
        (), "a YAML file that lists tasks, each with its name, weight, prompts, rewards, tools and limits"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "tasks", tuple(map(_as_task, each(self.tasks))))
        super().__post_init__()
        tasks = self.listed_tasks()
        for name, count in Counter(task.name for task in tasks).items():
            if count > 1:
                raise UserError(f"{count} tasks are named {name}. Give each a name of its own.")
        if tasks and not any(task.weight for task in tasks):
            raise UserError("All tasks have the weight 0, which leaves nothing to train on. Raise one.")
        self.task_configs()  # so that a task whose settings contradict the run's is refused now

    def listed_tasks(self) -> Sequence[Task]:
        """The `tasks`. Weighted files of prompts count as a task each, which is named after its file."""
        weights, files = each(getattr(self, "dataset_weights", None)), each(getattr(self, "prompt_dataset", None))
        if not weights:
            return self.tasks
        if self.tasks:
            raise UserError("--dataset_weights does not go with --tasks. Give each task a weight instead.")
        if len(weights) != len(files):
            raise UserError(f"--dataset_weights has {len(weights)} weights, so give as many --prompt_dataset.")
        stems = [re.sub(r"\W+", "_", Path(file).stem)[:60] if isinstance(file, str | Path) else "" for file in files]
        are_distinct = len(set(stems) - {"", DEFAULT_TASK}) == len(stems)
        names = stems if are_distinct else [f"{stem or 'source'}-{n}" for n, stem in enumerate(stems, 1)]
        sources = zip(names, files, weights, strict=True)
        return [Task(name=name, prompt_dataset=file, weight=weight) for name, file, weight in sources]

    def task_configs(self: Config) -> dict[str, Config]:
        """For each task by its name, the config of a run on that task alone."""
        configs = {}
        for task in self.listed_tasks():
            settings: dict[str, Any] = {"tasks": (), "dataset_weights": None} | task.overrides()
            with naming_task(task.name):
                configs[task.name] = replace(self, **{name: settings[name] for name in settings.keys() & vars(self)})
        return configs or {DEFAULT_TASK: self}

    def task_weights(self) -> dict[str, float]:
        return {task.name: task.weight for task in self.listed_tasks()} or {DEFAULT_TASK: 1.0}


def _as_task(given: Any) -> Task:
    if isinstance(given, Mapping) and "name" in given:
        return Task(**given)
    if not isinstance(given, Task):
        raise UserError("--tasks must be a list of coati.Task, or of mappings that each have a name.")
    return given
