"""How the cost of reading and encoding grows with the rows: python benchmarks/data.py

The time is CPU time, so other work on the machine changes it little. Each measurement has a process of its own.
"""

import argparse
import csv
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

import psutil

from coati.config.data import DataOptions
from coati.data import Conversation, DataSource, as_answer, read_rows
from coati.embedded import helpdesk

T = TypeVar("T")
Costs = dict[str, tuple[float, float]]  # for each stage: seconds, and MiB that the process has gained for itself

FORMATS = ("jsonl", "json", "csv", "parquet", "xlsx")
HEADER = ("prompt", "completion")


def examples(count: int) -> Iterator[tuple[str, str]]:
    """No two are alike, so that nothing gains from having seen a row."""
    for number, row in enumerate(random.Random(0).choices(helpdesk.sft_rows(1000), k=count)):
        yield f"Ticket {number}. {row['instruction']}", row["output"]


def write(path: Path, count: int) -> None:
    rows = (dict(zip(HEADER, example, strict=True)) for example in examples(count))
    if path.suffix == ".parquet":
        from pyarrow import Table, parquet

        parquet.write_table(Table.from_pylist(list(rows)), path)
    elif path.suffix == ".xlsx":
        from openpyxl import Workbook

        book = Workbook(write_only=True)
        sheet = book.create_sheet()
        for cells in (HEADER, *examples(count)):
            sheet.append(cells)
        book.save(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([HEADER, *examples(count)])
    else:
        path.write_text(json.dumps(list(rows)) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def own_memory() -> float:
    """Without the pages of mapped files, which all ranks share and the system can drop."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


def measure(path: Path, count: int, template: bool) -> Costs:
    costs: Costs = {}

    def stage(name: str, work: Callable[[], T]) -> T:
        memory, start = own_memory(), time.process_time()
        result = work()
        costs[name] = time.process_time() - start, own_memory() - memory
        return result

    source = DataSource.open(path, "")
    read_rows(source, "train", as_answer, DataOptions(), limit=1)  # imports the format's library
    rows = stage(f"read {path.suffix}", lambda: read_rows(source, "train", as_answer, DataOptions()))
    assert len(rows) == count
    if path.suffix == ".jsonl":
        from coati.data import Codec, encode_answers
        from coati.embedded.tokenizer import built_in_tokenizer

        tokenizer = built_in_tokenizer()
        codec = Codec(tokenizer, frozenset([tokenizer.eos_token_id]))
        codec.choose_template("auto", [Conversation((), "dialogue")] * template)
        built = stage("encode", lambda: encode_answers(rows, codec, 1024, ""))
        found = stage("open the encoded rows again", lambda: encode_answers(rows, codec, 1024, ""))
        assert len(built) == len(found) == count
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--template", action="store_true", help="encode through the built-in chat template")
    flags = parser.parse_args()
    few, many = flags.rows
    print(f"| stage | {few:,} rows | {many:,} rows | ratio | memory kept for {many:,} |\n" + "| --- " * 5 + "|")
    for suffix in flags.formats:
        results = []
        for count in flags.rows:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
                os.environ.update(COATI_CACHE=folder, TOKENIZERS_PARALLELISM="false")
                write(path := Path(folder, f"rows.{suffix}"), count)
                results.append(pool.submit(measure, path, count, flags.template).result())
        for name, (short, _) in results[0].items():
            long, memory = results[1][name]
            print(f"| {name} | {short:.2f} s | {long:.2f} s | {long / short:.1f} | {memory:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
