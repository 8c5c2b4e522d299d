"""A run's logged samples, packed so that a browser opens any number of them quickly."""

import base64
import hashlib
import json
import math
import zlib
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from coati.config.tasks import DEFAULT_TASK
from coati.runs.samples import readable, thumbnails_in
from coati.tools.report.runs import number, parsed_row, reading

BLOCK_BYTES = 2**18


class Entry(NamedTuple):
    """What the page's filters need to know of a sample."""

    step: int
    task: str
    group: int | str
    reward: float | None
    is_cut_off: int


@dataclass(frozen=True)
class Block:
    """Neighbouring samples. A browser reads every block's `index`, but unpacks only the samples that it shows."""

    index: list[Entry]
    packed: str  # the readable samples as JSON, deflated, in Base64
    damaged_lines: int


@dataclass(frozen=True)
class SampleLog:
    blocks: list[Block]

    @property
    def steps(self) -> list[int]:
        return sorted({entry.step for block in self.blocks for entry in block.index})

    def at(self, steps: Set[int]) -> Iterator[tuple[Entry, dict[str, Any]]]:
        """The readable samples of these steps."""
        for block in self.blocks:
            if any(entry.step in steps for entry in block.index):
                samples = json.loads(zlib.decompress(base64.b64decode(block.packed)))
                yield from (pair for pair in zip(block.index, samples, strict=True) if pair[0].step in steps)


class SampleReader:
    """Reads logs of samples. When it reads one again, it packs only the blocks that have changed."""

    def __init__(self) -> None:
        self._blocks: dict[Path, dict[bytes, Block]] = {}

    def read(self, path: Path) -> SampleLog:
        earlier, now, blocks = self._blocks.get(path, {}), {}, []
        with reading(path) as file:
            while lines := file.readlines(BLOCK_BYTES):
                digest = hashlib.sha256(b"".join(lines)).digest()
                now[digest] = earlier.get(digest) or _block(lines)
                blocks.append(now[digest])
        self._blocks[path] = now
        return SampleLog(blocks)


def _block(lines: list[bytes]) -> Block:
    index, samples, damaged = [], [], 0
    for line in lines:
        if not (row := parsed_row(line)):
            damaged += bool(line.strip()) and line.endswith(b"\n")  # the last line may still be half written
            continue
        samples.append(readable(row) | thumbnails_in(row) | {"advantage": _finite(row.get("advantage"))})
        index.append(entry_of(row))
    return Block(index, base64.b64encode(zlib.compress(json.dumps(samples).encode(), 1)).decode(), damaged)


def entry_of(row: dict[str, Any]) -> Entry:
    group = row.get("group")
    if not isinstance(group, int):  # older logs have none, but the samples of one prompt are neighbours there too
        group = f"{zlib.crc32(ascii(row.get('prompt')).encode()):08x}"
    is_cut_off = row.get("ended") is False or bool(row.get("cut_off"))
    return Entry(row["step"], str(row.get("task", DEFAULT_TASK)), group, _finite(row.get("reward")), int(is_cut_off))


def _finite(value: Any) -> float | None:
    return None if math.isnan(finite := number(value)) else finite
