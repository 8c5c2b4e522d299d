"""Flags, made from the fields of the configs."""

import argparse
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, NoReturn, get_args

import yaml

import coati
from coati.cli.commands import COMMANDS
from coati.cli.groups import MAIN, flag_groups
from coati.config.data import Dataset
from coati.config.files import flag_names, read_yaml
from coati.config.options import Options, each, kind_of, name_of, takes_several, words_of
from coati.config.paths import check_paths
from coati.config.secrets import from_environment, without_secrets
from coati.config.tasks import Task, naming_task
from coati.config.trl_names import hint
from coati.errors import UserError

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{without_secrets(message)}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> tuple[str, Options]:
    if (two_words := " ".join(arguments[:2])) in COMMANDS:  # as in `coati plan sft`
        arguments = [two_words, *arguments[2:]]
    parser = _parser(arguments[0] if arguments else None)
    namespace, unknown = parser.parse_known_args(arguments or ["--help"])
    given = vars(namespace)
    command = given.pop("command")
    settings = {setting.name: setting for setting in fields(COMMANDS[command].config)}
    if unknown:
        word = re.sub("(?s)=.*|(?<=://).*", "", unknown[0])  # a value or a URL may be a secret
        raise UserError(f"`coati {command}` does not take {word}. {_hint(word, _flags(settings), command)}")
    if file := given.pop("config", None):
        given = _from_file(file, settings, command) | given
    for name, setting in settings.items():
        if setting.default is MISSING and name not in given:
            raise UserError(f"`coati {command}` needs {name_of(setting)}: {setting.metadata['help']}.")
    config = COMMANDS[command].config(**{name: _convert(settings[name], text) for name, text in given.items()})
    check_paths(config)
    return command, config


def _parser(chosen: str | None) -> _Parser:
    """With the flags of the chosen command alone: a sweep parses thousands of command lines."""
    parser = _Parser(prog="coati", description=(coati.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"coati {coati.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (config, *_) in COMMANDS.items():
        about = config.__doc__ or ""
        bare = [setting for setting in fields(config) if "positional" in setting.metadata]
        usage = " ".join(
            ["%(prog)s", *(name_of(setting) + "..." * _takes_a_list(setting) for setting in bare), "[flags]"]
        )
        flags = commands.add_parser(
            name, help=about.replace("%", "%%"), description=about, allow_abbrev=False, usage=usage, add_help=False
        )
        if name == chosen:
            _add_groups(flags, config)
    return parser


def _add_groups(parser: argparse.ArgumentParser, config: type[Options]) -> None:
    for title, settings in flag_groups(config).items():
        group = parser.add_argument_group(title)
        for setting in settings:
            (_add_positional if "positional" in setting.metadata else _add_flag)(group, setting)
        if title == MAIN:
            group.add_argument("--config", metavar="FILE", help="a YAML file of any flags; the command line wins")
            group.add_argument("-h", "--help", action="help", help="show this text")


def _add_positional(parser: argparse._ArgumentGroup, setting: Field[Any]) -> None:
    options: dict[str, Any] = {"nargs": "+"} if _takes_a_list(setting) else {}
    help, metavar = setting.metadata["help"].replace("%", "%%"), name_of(setting)
    argument = parser.add_argument(setting.name, help=help, metavar=metavar, default=argparse.SUPPRESS, **options)
    argument.required = False  # --config may give it


def _add_flag(parser: argparse._ArgumentGroup, setting: Field[Any]) -> None:
    kind, choices, help = kind_of(setting), setting.metadata["choices"], setting.metadata["help"]
    if setting.default not in (None, MISSING, ()) and setting.default is not False:
        help += f" (default: {setting.default})"
    metavar = "|".join(choices) if choices else {bool: "True|False", int: "N", float: "X", str: "VALUE"}[kind]
    metavar = "|".join([metavar, *words_of(setting)])
    options: dict[str, Any] = {"dest": setting.name, "default": argparse.SUPPRESS, "metavar": metavar}
    if kind is bool:
        options |= {"nargs": "?", "const": "true"}
    if _takes_a_list(setting):
        options |= {"nargs": "+", "action": "extend"}
    parser.add_argument(f"--{setting.name}", help=help.replace("%", "%%"), **options)
    if "_" in setting.name:
        parser.add_argument(f"--{setting.name.replace('_', '-')}", help=argparse.SUPPRESS, **options)


def _convert(setting: Field[Any], given: Any) -> Any:
    kind = kind_of(setting)
    if setting.name == "tasks":
        return [task for item in each(given) for task in _tasks_in(item)]
    if not setting.repr:  # it is a secret
        texts = [from_environment(text, name_of(setting)) for text in each(given)]
        return texts if takes_several(setting) else texts[0]
    if _takes_files(setting):  # a lone value may also be a folder or a hub name
        return each(given)[0] if len(each(given)) == 1 else list(given)
    if not takes_several(setting):
        return _from_text(kind, given)
    # Only numbers are split at commas: a path or a URL may hold one.
    return [_from_text(kind, part) for text in each(given) for part in ([text] if kind is str else text.split(","))]


def _takes_files(setting: Field[Any]) -> bool:
    return set(get_args(Dataset)) <= set(get_args(setting.type))


def _takes_a_list(setting: Field[Any]) -> bool:
    return takes_several(setting) or _takes_files(setting)


def _from_text(kind: type, text: str) -> Any:
    """Text that does not convert is passed on, for the config to refuse with its own message."""
    try:
        return _BOOLEANS.get(text.lower(), text) if kind is bool else kind(text)
    except ValueError:
        return text


def _from_file(path: str, settings: Mapping[str, Field[Any]], command: str) -> dict[str, str | list[str]]:
    # BaseLoader keeps every value as text, so that it is read exactly as the same flag would be.
    loaded = read_yaml(path, yaml.BaseLoader, f"--config {path}", "a YAML file of flags") or {}
    if not isinstance(loaded, dict):
        raise UserError(f"--config {path} must map flags to values, as in `lr: 1e-5`.")
    return _values(loaded, settings, f"--config {path}", f"`coati {command}`", f"See `coati {command} --help`.")


def _tasks_in(given: str | dict[str, Any]) -> list[Task]:
    """One entry of `tasks` in a YAML file, or all that a file lists, at its top or under `tasks`."""
    if isinstance(given, str):
        listed = read_yaml(given, yaml.BaseLoader, f"--tasks {given}", "a YAML file that lists tasks")
        listed = listed.get("tasks") if isinstance(listed, dict) else listed
        if not (listed and isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
            raise UserError(f"--tasks {given} must list tasks, as in `- {{name: maths, prompt_dataset: maths.jsonl}}`.")
        return [task for entry in listed for task in _tasks_in(entry)]
    if not (given.get("name") and isinstance(given["name"], str)):
        raise UserError("A task has no name. Give each one, as in `name: maths`.")
    settings = {setting.name: setting for setting in fields(Task)}
    cure = "It takes the flags for prompts, rewards, tools, environments and lengths; give others to the run."
    values = _values(given, settings, f"Task {given['name']}", "a task", cure)
    with naming_task(given["name"]):
        return [Task(**{name: _convert(settings[name], text) for name, text in values.items()})]


def _values(
    loaded: Mapping[str, Any], settings: Mapping[str, Field[Any]], where: str, owner: str, cure: str
) -> dict[str, Any]:
    """The texts of a YAML mapping by the names of their settings. `cure` is for an unknown key that is like none."""
    values = {}
    for name, key in flag_names(loaded, where).items():
        value = loaded[key]
        if name not in settings:
            raise UserError(f"{where}: {owner} does not take {key}. {hint(key, list(settings)) or cure}")
        if name == "log_with" and isinstance(value, list):
            value = ",".join(map(str, value))
        several, kinds = _takes_a_list(settings[name]), (str, dict) if name == "tasks" else str
        if not all(isinstance(item, kinds) for item in (each(value) if several else [value])):
            raise UserError(f"{where}: {key} must be a single value{' or a list of them' * several}.")
        if value not in ("", "~", "null"):
            values[name] = value
    return values


def _flags(settings: Mapping[str, Field[Any]]) -> list[str]:
    return [name for name, setting in settings.items() if "positional" not in setting.metadata]


def _hint(flag: str, names: Iterable[str], command: str) -> str:
    return hint(flag, list(names)) or f"See `coati {command} --help`."
