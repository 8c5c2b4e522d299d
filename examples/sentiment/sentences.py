"""Positive and negative sentences, from two text files or from a labelled data set."""

import argparse
import random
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

    def shuffled(self, seed: int) -> tuple["Sentences", list[str]]:
        """Each kind on its own, and both mixed."""
        rng = random.Random(seed)
        apart = Sentences(*(rng.sample(kind, len(kind)) for kind in self))
        return apart, rng.sample(apart.positive + apart.negative, len(apart.positive) + len(apart.negative))

    def pairs(self) -> list[dict[str, str]]:
        return [{"chosen": good, "rejected": bad} for good, bad in zip(*self, strict=False)]

    def to_judge(self) -> list[str]:
        """256 prompts, half of each kind."""
        return first_words(self.positive[:128] + self.negative[:128])


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", help="a `datasets` name or folder with text and label (1 is positive)")
    parser.add_argument("--positive", help="instead: a text file with a positive sentence on each line")
    parser.add_argument("--negative", help="and one with negative sentences")
    parser.add_argument("--held_out", type=int, default=331, help="the last so many of each kind are never trained on")
    parser.add_argument("--validate", action="store_true", help="to choose settings: judge on training lines set aside")
    parser.add_argument("--seed", type=int, default=0)


def read_sentences(flags: argparse.Namespace) -> tuple[Sentences, Sentences]:
    """Those to train on, and those that are held out."""
    if bool(flags.dataset) == bool(flags.positive and flags.negative):
        raise UserError("Give either --dataset, or both --positive and --negative.")
    everything = from_dataset(flags.dataset) if flags.dataset else from_files(flags.positive, flags.negative)
    return everything.split(flags.held_out)


def read_task(flags: argparse.Namespace) -> tuple[Sentences, list[str], Sentences]:
    """The training sentences by kind, both kinds mixed, and those to judge on."""
    train, held_out = read_sentences(flags)
    train, mixed = train.shuffled(flags.seed)
    train, validation = train.split(min(128, flags.held_out))
    set_aside = {*validation.positive, *validation.negative}
    mixed = [sentence for sentence in mixed if sentence not in set_aside]
    return train, mixed, validation if flags.validate else held_out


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
