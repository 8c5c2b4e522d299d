"""Paths that cannot exist, on which even asking whether they do raises."""

import errno
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from coati.config.options import Options, each, name_of
from coati.errors import UserError

LONGEST_NAME = 255  # bytes


def check_paths(config: Options) -> None:
    for task in getattr(config, "tasks", ()):
        check_paths(task)
    for setting in fields(config):
        if "positional" in setting.metadata or _takes_a_path(setting.type):
            for value in each(getattr(config, setting.name)):
                if isinstance(value, str) and "://" not in value:
                    check_path(value, name_of(setting))


def check_path(path: str | Path, label: str) -> None:
    if problem := _problem(path):
        raise UserError(f"{label}: the path {str(path)!r:.200} cannot exist: {problem}. Check it.")


def _takes_a_path(kind: Any) -> bool:
    return kind in (Path, os.PathLike) or any(map(_takes_a_path, get_args(kind)))


def _problem(path: str | Path) -> str | None:
    try:
        if any(len(name) > LONGEST_NAME for name in os.fsencode(path).split(b"/")):
            return os.strerror(errno.ENAMETOOLONG)
        os.stat(path)
    except ValueError:
        return "it holds a character that no path can"
    except OSError as error:
        return error.strerror if error.errno in (errno.ENAMETOOLONG, errno.ELOOP) else None
    return None
