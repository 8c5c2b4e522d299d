"""How data is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coati.config.options import Options, option, positional
from coati.config.templates import TemplateOptions
from coati.errors import UserError

Dataset = str | Path | Iterable[str | Path] | Iterable[Mapping[str, Any]]

BUILT_IN = "builtin:helpdesk"  # in place of a data set, it asks for the rows of the built-in task
DATA = "JSON, JSON Lines, CSV, xlsx, Parquet or text files, a folder or glob of these, or a hub NAME[@REVISION]"


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    subset: str | None = option(None, "the configuration or sub-folder of a data set, or the sheet of a workbook")
    split: str | None = option(None, "the split of a data set or folder (default: train; for score, test)")
    columns: str | None = option(None, "coati's column names and yours, as in prompt=title,answer=meta.gold")
    encoding: str | None = option(
        None, "how text files without a byte-order mark are read, such as cp1252 (default: UTF-8)"
    )
    image_root: str | Path | None = option(None, "a folder in which images may lie, besides the data file's own")
    min_score: float | None = option(None, "for SFT, drop a ranked row whose best answer scores below this")
    skip_bad_rows: bool = option(False, "go on without rows that cannot be read, and count them")
    data_version: int = option(
        3, "the rules by which rows are read and encoded; a resumed run keeps its own", least=1, most=3
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, TypeError, ValueError):
            cure = "Give a name that Python knows, such as utf-8, utf-16-le, cp1251 or gbk"
            raise UserError(f"--encoding is {self.encoding!r}, which is no text encoding. {cure}.") from None


@dataclass(frozen=True, kw_only=True)
class PreviewConfig(TemplateOptions, DataOptions):
    """Show rows as coati understands them: a JSON line for each."""

    file: Dataset = positional(DATA)
    task: str = option("sft", "what to read the rows as", choices=("sft", "reward", "prompts"))
    max_datasets_size: int | None = option(None, "read only this many rows, from the start", least=1)
    pretrain: str | Path | None = option(None, "add token counts, by this model's tokenizer")
    render: bool = option(False, "with --pretrain, add the text that the model reads, with the trained tokens marked")
    max_len: int | None = option(None, "cut rows to this many tokens (default: cut none)", least=2)
    max_image_pixels: int | None = option(None, "with --pretrain, scale images down to so many pixels", least=1)
    trust_remote_code: bool = option(False, "let a model folder run its own Python code")
