"""Write docs/settings.md, the reference of all settings, from the configs: python scripts/settings_page.py"""

from collections import defaultdict
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, NamedTuple

from coati.cli.commands import COMMANDS
from coati.cli.groups import flag_groups
from coati.config.options import name_of

PAGE = Path(__file__).parents[1] / "docs/settings.md"
SUPERVISED, RL = ("sft", "reward", "dpo", "kto"), ("ppo", "grpo", "distill")
SHORT_NAMES = {"training": SUPERVISED + RL, "supervised": SUPERVISED, "RL": RL}
BORROWERS = ("check", "plan")  # these take a training command's flags, which are not listed for them again

INTRODUCTION = """\
# Settings

<!-- Written by `python scripts/settings_page.py`. Change the configs, and not this page. -->

A setting has the same name everywhere: `--max_epochs 2` on the command line, `max_epochs: 2` in the YAML file of
`--config`, and `max_epochs=2` in a [Python config](python.md). The command line wins over the file, and also takes
hyphens for underscores. A switch works alone or with `True` or `False`. `coati COMMAND --help` prints the settings of
one command.

Settings that several commands share come first, and then [each command's own](#commands). *Supervised* stands for
`sft`, `reward`, `dpo` and `kto`; *RL* for `ppo`, `grpo` and `distill`; and *training* for all seven. `check` and `plan`
also take the settings of the training command that they try."""


class Setting(NamedTuple):
    """A line of the page. Commands share a line if all three cells are the same."""

    flag: str
    default: str
    meaning: str


def setting_of(field: Field[Any]) -> Setting:
    meaning = field.metadata["help"]
    if choices := field.metadata["choices"]:
        meaning += ": " + ", ".join(f"`{choice}`" for choice in choices)
    default = "required" if field.default is MISSING else "" if field.default in (None, ()) else str(field.default)
    return Setting(f"`{name_of(field)}`", default, meaning.replace("|", r"\|").replace("<", r"\<"))


def shortened(commands: list[str]) -> str:
    """The commands, with a short name in place of each whole set: sft, reward, dpo, kto, chat -> supervised, chat."""
    names = []
    for name, members in SHORT_NAMES.items():
        if set(members) <= set(commands):
            names.append(name)
            commands = [command for command in commands if command not in members]
    return ", ".join(names + commands)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def page() -> str:
    configs = {name: command.config for name, command in COMMANDS.items() if " " not in name}
    training = {field.name for name in SHORT_NAMES["training"] for field in fields(configs[name])}
    takers, topics = defaultdict(list), {}
    for command in [*RL, *SUPERVISED, *(name for name in configs if name not in SHORT_NAMES["training"])]:
        for topic, group in flag_groups(configs[command]).items():
            for field in group:
                if command not in BORROWERS or field.name not in training:
                    takers[setting_of(field)].append(command)
                    topics.setdefault(setting_of(field), topic)

    by_flag, by_topic, by_command = defaultdict(list), defaultdict(list), defaultdict(list)
    for setting, commands in takers.items():
        if len(commands) == 1:
            by_command[commands[0]].append([*setting])
        else:
            by_flag[setting.flag].append(setting)
    for meanings in by_flag.values():  # those of one flag stand together
        by_topic[topics[meanings[0]]] += [[*setting, shortened(takers[setting])] for setting in meanings]

    parts = [INTRODUCTION]
    for topic, rows in by_topic.items():
        parts += [f"## {topic[0].upper()}{topic[1:]}", table(["setting", "default", "meaning", "commands"], rows)]
    parts.append("## Commands")
    for command, config in configs.items():
        parts += [f"### coati {command}", config.__doc__ or ""]
        if rows := by_command[command]:
            parts.append(table(["setting", "default", "meaning"], rows))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
