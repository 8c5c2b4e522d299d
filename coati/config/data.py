"""How data is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coati.options import Options, option

Dataset = str | Path | Iterable[Mapping[str, Any]]

DATA = "a JSON, JSON Lines, CSV or text file, or a `datasets` name or folder"


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    subset: str | None = option(None, "the configuration or sub-folder of a `datasets` data set")
