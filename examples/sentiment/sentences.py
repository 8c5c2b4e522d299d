"""Positive and negative sentences, from two text files or from a labelled data set."""

from pathlib import Path
from typing import NamedTuple

from coati import UserError


class Sentences(NamedTuple):
    positive: list[str]
    negative: list[str]

    def split(self, held_out: int) -> tuple["Sentences", "Sentences"]:
        """All but the last `held_out` of each kind, and those."""
        if not 0 < held_out < min(map(len, self)):
            raise UserError(
                f"--held_out must be above 0 and below {min(map(len, self))}, the size of the smaller kind."
            )
        return Sentences(*(kind[:-held_out] for kind in self)), Sentences(*(kind[-held_out:] for kind in self))


def from_files(positive: str, negative: str) -> Sentences:
    return Sentences(_lines(positive), _lines(negative))


def from_dataset(name: str) -> Sentences:
    import datasets

    try:
        saved = any((Path(name) / marker).exists() for marker in ("dataset_dict.json", "state.json"))
        rows = datasets.load_from_disk(name) if saved else datasets.load_dataset(name)
        rows = rows["train"] if isinstance(rows, dict) else rows
        labelled = [(row["label"], row["text"].strip()) for row in rows]
    except (OSError, KeyError, ValueError) as error:
        raise UserError(f"--dataset {name} must have a train split with text and label columns: {error!r}") from None
    return Sentences(*([text for label, text in labelled if label == wanted and text] for wanted in (1, 0)))


def first_words(sentences: list[str]) -> list[str]:
    return [" ".join(sentence.split()[:4]) for sentence in sentences]


def _lines(path: str) -> list[str]:
    try:
        lines = Path(path).read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} must be a UTF-8 text file with a sentence on each line: {error}") from None
    return [line.strip() for line in lines if line.strip()]
