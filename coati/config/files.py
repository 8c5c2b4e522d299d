"""The YAML files that users write: flags, sweeps and placements."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from coati.errors import UserError, brief, written

MOST_BYTES = 10**6  # of the file, and of its values once each alias is written out
DEEPEST = 20


def read_yaml(path: str | Path, loader: type[yaml.BaseLoader | yaml.SafeLoader], label: str, wanted: str) -> Any:
    try:
        with open(path, "rb") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise UserError(f"it has more than {MOST_BYTES:,} bytes. Give {wanted}.")
        _check(yaml.parse(text, yaml.BaseLoader))
        return yaml.load(text, loader)
    except UserError as error:
        raise UserError(f"{label} cannot be read: {written(error)}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        line = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"{label} cannot be read{line}: {brief(error)}. Give {wanted}.") from None


def flag_names(given: Mapping[str, Any], where: str) -> dict[str, str]:
    """Each flag's name, and its key in the file. `--max-len` and `max_len` are one flag."""
    keys: dict[str, str] = {}
    for key in given:
        if (other := keys.setdefault(key.lstrip("-").replace("-", "_"), key)) != key:
            raise UserError(f"{where} gives `{other}` a second time, as `{key}`. Keep one.")
    return keys


@dataclass
class _Node:
    """As it would be with its aliases written out."""

    size: int = 1
    depth: int = 0
    anchor: str | None = None
    text: str | None = None  # of a scalar
    keys: set[str] | None = None  # of a mapping
    children: int = 0


def _check(events: Iterable[yaml.Event]) -> None:
    """Before anything is built: a few lines of aliases can stand for gigabytes, and the loader recurses."""
    parents, anchored = [_Node()], dict[str | None, _Node]()
    for event in events:
        place = f"line {event.start_mark.line + 1}" if event.start_mark else "it"
        if isinstance(event, yaml.CollectionStartEvent):
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            parents.append(_Node(anchor=event.anchor, keys=set() if is_mapping else None))
            anchored[event.anchor] = _Node(depth=DEEPEST)  # while it is open, an alias would put it inside itself
        elif isinstance(event, yaml.AliasEvent):
            _add(anchored.get(event.anchor, _Node()), parents[-1], place)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = node = _Node(1 + len(event.value), text=event.value)
            _add(node, parents[-1], place)
        elif isinstance(event, yaml.CollectionEndEvent):
            node = parents.pop()
            anchored[node.anchor] = node
            _add(node, parents[-1], place)
        if len(parents) + parents[-1].depth > DEEPEST:
            raise UserError(f"{place} nests more than {DEEPEST} levels deep. Write its values plainly.")


def _add(node: _Node, parent: _Node, place: str) -> None:
    if parent.keys is not None and parent.children % 2 == 0 and node.text is not None:
        if node.text in parent.keys:
            raise UserError(f"{place} gives `{node.text}` a second time. Keep one.")
        parent.keys.add(node.text)
    parent.children += 1
    parent.size += node.size
    parent.depth = max(parent.depth, node.depth + 1)
    if parent.size > MOST_BYTES:
        raise UserError(f"by {place}, its aliases stand for more than {MOST_BYTES:,} bytes. Use fewer.")
