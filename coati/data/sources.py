"""What a data flag names -> its splits, each a list of files or an iterable of rows."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coati.config.options import could_be_hub_name
from coati.data.formats import SUFFIXES, TEXT, suffix_of
from coati.data.formats.hub import folders_of, hub_splits, is_datasets_folder
from coati.errors import UserError, brief

log = logging.getLogger(__name__)

HELD_OUT_SPLITS = ("test", "validation", "test_prefs", "test_sft")
TRAINING_SPLITS = ("train", "train_prefs", "train_sft")

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_LONGEST_PATH = 4096
_SUFFIX = rf"\.({'|'.join(suffix[1:] for suffix in SUFFIXES)})(\.gz)?"
_DATA_FILE = re.compile(rf"(?i).*{_SUFFIX}")
_LIKE_A_PATH = re.compile(rf"(?i)\S*{_SUFFIX}|[\w.~-]*/\S*")
_NOT_DATA = re.compile(r"\.|__|~\$|(readme|licen[cs]e|dataset_infos?)(\.\w+)?$", re.IGNORECASE)


class Files(dict[str, Path]):
    """By what messages call them."""


@dataclass(frozen=True)
class DataSource:
    flag: str
    label: str  # the flag and its value, for messages
    subset: str | None
    splits: Mapping[str, Files | Iterable[Any]]
    folders: Sequence[Path] = ()  # where the images of rows that `datasets` has loaded may lie

    @staticmethod
    def open(dataset: Any, flag: str, subset: str | None = None) -> "DataSource":
        """`dataset` is a file, a folder, a glob, a hub name with or without @REVISION, a list of files, or rows."""
        if not isinstance(dataset, str | Path):
            return DataSource(flag, flag, subset, _python_splits(dataset, flag))
        label = f"{flag} {dataset}".strip()
        try:
            return DataSource(flag, label, subset, _splits(str(dataset), flag, label, subset), folders_of(str(dataset)))
        except (OSError, ValueError) as error:
            raise UserError(f"{label} cannot be read: {brief(error)}. Check the path.") from None

    def split(self, name: str | None = None, held_out: bool = False) -> str:
        """The one that was asked for, else the test split if `held_out` and there is one, else the one to train on."""
        found = self._first([name] if name else (*HELD_OUT_SPLITS * held_out, *TRAINING_SPLITS))
        if found is None and (name or len(self.splits) != 1):
            cure = f"Name one of {', '.join(self.splits)} with --split" if len(self.splits) > 1 else "Leave --split out"
            raise UserError(f"{self.label} has no split {name or 'train'!r}. {cure}.")
        return found or next(iter(self.splits))

    def held_out_split(self, trained: str | None) -> str | None:
        """A test split other than `trained`. `train_sft` is tested on `test_sft`."""
        twins = [trained.replace("train", "test")] if trained else []
        return self._first(name for name in (*twins, *HELD_OUT_SPLITS) if name != trained)

    def is_stream(self, split: str) -> bool:
        """Whether the rows come one by one, as from a generator or an `IterableDataset`, and may never end."""
        rows = self.splits[split]
        return not isinstance(rows, Sized) or any(kind.__name__ == "IterableDataset" for kind in type(rows).__mro__)

    def _first(self, names: Iterable[str]) -> str | None:
        return next(filter(self.splits.__contains__, names), None)


def files_of(dataset: Any, subset: str | None = None) -> list[Path]:
    """The local files that a data flag names. There are none for a hub name, rows from Python or a wrong path."""
    if paths := _paths_in(dataset):
        return [file for path in paths for file in files_of(path, subset)]
    if not isinstance(dataset, str | Path):
        return []
    try:
        path = Path(dataset)
        if not path.is_dir():
            return [path] if path.exists() else _matches(str(dataset))
        folder = path / subset if subset and (path / subset).is_dir() else path
        found = _walk(folder)
        return _data_files(found) or [file for file in found if file.suffix == ".arrow"]
    except (OSError, ValueError):
        return []


def _paths_in(dataset: Any) -> list[str]:
    """The items of a list that names files. There are none for rows, which may be a list of texts too."""
    if not isinstance(dataset, list | tuple | set) or not all(isinstance(item, str | os.PathLike) for item in dataset):
        return []
    names = [os.fspath(item) for item in dataset]
    is_listing = (
        any(isinstance(item, os.PathLike) for item in dataset)
        or any(_DATA_FILE.fullmatch(name) and os.path.isfile(name) for name in names)
        or all(map(_may_be_path, names))
    )
    return (sorted(names) if isinstance(dataset, set) else names) if is_listing else []


def _may_be_path(text: str) -> bool:
    if len(text) > _LONGEST_PATH:
        return False
    return bool(_LIKE_A_PATH.fullmatch(text)) or os.path.exists(text) or os.path.isdir(os.path.dirname(text))


def _listed_files(paths: list[str], flag: str) -> Files:
    """In the order of the list. A file that stands in it twice is read twice."""
    found = Files()
    for number, path in enumerate(paths, 1):
        label, files = f"{flag} {path}".strip(), files_of(os.path.expanduser(path))
        if os.path.isdir(path):
            raise UserError(f"{label} is a folder, but a list holds files. Name them with a glob, or give it alone.")
        if not files:
            raise UserError(f"{label}: there is no such file. Check the path.")
        for name, file in _files(files, flag).items():
            found[f"{name} (entry {number})" if name in found else name] = file
    return found


def _python_splits(rows: Any, flag: str) -> Mapping[str, Any]:
    if hasattr(rows, "itertuples"):  # iterating a DataFrame would give its column names
        rows = rows.to_dict("records")
    splits = rows if isinstance(rows, Mapping) else {"train": rows}
    if not splits or any(isinstance(split, str | bytes) or not _is_iterable(split) for split in splits.values()):
        raise UserError(f"{flag} must be a path, a hub name or a list of rows, not this {type(rows).__name__}.")
    listed = {name: _listed_files(paths, flag) for name, split in splits.items() if (paths := _paths_in(split))}
    return {**splits, **listed}


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _splits(name: str, flag: str, label: str, subset: str | None) -> Mapping[str, Any]:
    path = Path(name)
    if path.is_dir():
        folder = path / (subset or "")
        if is_datasets_folder(path) or is_datasets_folder(folder):
            return hub_splits(name, label, subset)
        if not folder.is_dir():
            raise UserError(f"{label} has no sub-folder {subset!r}. Check --subset.")
        return _folder_splits(folder, flag, label) or hub_splits(name, label, subset)
    if path.exists():
        return {"train": Files({label: path})}
    repository, _, revision = name.partition("@")
    if glob.escape(name) != name:
        if files := _files(_matches(name), flag):
            return {"train": files}
    elif could_be_hub_name(repository) and suffix_of(path) not in SUFFIXES:
        if Path(repository).exists():
            raise UserError(f"{label}: {repository} is on disk, and only a hub name has revisions. Leave the @ out.")
        return hub_splits(repository, label, subset, revision or None)
    raise UserError(f"{label}: there is no such file or folder. Check the path.")


def _folder_splits(folder: Path, flag: str, label: str) -> dict[str, Files]:
    """By the words in the files' names, as `datasets` does it. Nothing, if the files are Arrow's."""
    found = _walk(folder)
    files = _data_files(found)
    if not files and not any(file.suffix == ".arrow" for file in found):
        cure = "To read other files, name them with a glob"
        raise UserError(f"{label} holds no {', '.join(SUFFIXES)} file. {cure}, such as '{folder / '*'}'.")
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of(file.relative_to(folder)), []).append(file)
    if None in splits and not any(name in splits for name in TRAINING_SPLITS):
        splits["train"] = splits.pop(None)
    named = {name: paths for name, paths in splits.items() if name is not None}
    if named and (unused := sorted(set(found).difference(*named.values()))):
        log.warning("%s: leaving out %d files, such as %s. A glob can name them.", label, len(unused), unused[0].name)
    if len(named) > 1:
        examples = (f"{name} ({paths[0].name}{', ...' * (len(paths) > 1)})" for name, paths in named.items())
        log.info("%s: the names of its files make the splits %s.", label, ", ".join(examples))
    return {name: _files(paths, flag) for name, paths in named.items()}


def _matches(pattern: str) -> list[Path]:
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))
    return [file for file in matches if file.is_file() and not _NOT_DATA.match(file.name)]


def _walk(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = [name for name in children if not _NOT_DATA.match(name)]
        found += [Path(parent, name) for name in names if not _NOT_DATA.match(name)]
    return sorted(found)


def _data_files(found: list[Path]) -> list[Path]:
    files = [file for file in found if suffix_of(file) in SUFFIXES]
    return [file for file in files if suffix_of(file) not in TEXT] or files  # text beside tables is mostly notes


def _split_of(path: Path) -> str | None:
    if shard := _SHARD.match(path.name):
        return shard[1]
    words = re.findall("[a-z]+", str(path).lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def _files(paths: Iterable[Path], flag: str) -> Files:
    return Files({f"{flag} {path}".strip(): path for path in paths})
