"""Find the right answers that a row holds, however a data set has packed them."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from coati.rewards.numbers import Ambiguous

GOLD_COLUMNS = ("answer", "solution", "output", "completion", "response", "label")
# Where an object keeps its answers: verl's search data has `target`, TriviaQA `value` and `aliases`, SQuAD `text`.
_KEYS = ("target", "ground_truth", "answer", "answers", "solution", "value", "aliases", "text", "content")

Gold = str | int | float | Decimal  # one right answer


def gold_of(row: Mapping[str, Any]) -> Any:
    """The row's cell with the answer, or None."""
    cells = (_plain(row.get(column)) for column in GOLD_COLUMNS)
    return next((cell for cell in cells if not _is_empty(cell)), None)


def right_answers(cell: Any) -> list[Gold]:
    """Unpack lists, objects and messages. Raises `Ambiguous` for an object that has no known place for an answer."""
    cell = _plain(cell)
    if _is_empty(cell):
        return []
    if isinstance(cell, Mapping):
        keys = [key for key in _KEYS if key in cell]
        if not keys:
            raise Ambiguous(f"it is an object with none of the keys {', '.join(_KEYS)}. Give it one of them")
        return right_answers([cell[key] for key in keys])
    if not isinstance(cell, list | tuple):
        return [cell]
    if all(isinstance(item, Mapping) and "role" in item for item in cell):  # a dialogue, which ends with the answer
        cell = [message.get("content") for message in cell if message["role"] == "assistant"][-1:]
    return [answer for item in cell for answer in right_answers(item)]


def as_text(gold: Gold) -> str:
    """A number is written out in full."""
    if not isinstance(gold, float | Decimal):
        return str(gold)
    number = Decimal(str(gold))
    if isinstance(gold, float) and abs(gold) > 2**53 and len(number.normalize().as_tuple().digits) > 14:
        raise Ambiguous("it is stored as a float, which has lost its last digits. Store it as text")
    return format(number, "f")


def _plain(cell: Any) -> Any:
    """Rows that come from pandas hold NumPy's arrays and numbers."""
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell


def _is_empty(cell: Any) -> bool:
    """Tables fill a cell that a row lacks with null, NaN or nothing."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, str | list | tuple | Mapping) and len(cell) == 0)
