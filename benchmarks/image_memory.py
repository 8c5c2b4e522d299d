"""The peak memory of an epoch of SFT on more and more images: python benchmarks/image_memory.py

The model is tiny, so that any growth shows. Each measurement has a process of its own.
"""

import argparse
import io
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow
import torch
from pyarrow import parquet
from transformers import AutoConfig

import coati
from coati.models import Actor
from coati.tools.bench import peak_memory
from coati.tools.bench.images import SeeingSource
from coati.tools.bench.workload import SHAPES, SPECIAL

SIDE = 128  # pixels; as noise, that is 48 KiB in a file
TEXT = {"prompt": "10 11", "completion": "12"}


def pictures(count: int) -> Iterator[bytes]:
    for seed in range(count):
        pixels = np.random.default_rng(seed).integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8)
        PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
        yield file.getvalue()


def write(path: Path, count: int) -> None:
    """Parquet holds the images' bytes, and JSON Lines their paths."""
    if path.suffix == ".parquet":
        rows = [TEXT | {"image": data} for data in pictures(count)]
        parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=100)
        return
    for number, data in enumerate(pictures(count)):
        path.with_name(f"{number}.png").write_bytes(data)
    path.write_text("".join(json.dumps(TEXT | {"image": f"{number}.png"}) + "\n" for number in range(count)))


def peak_of_an_epoch(path: Path) -> int:
    model = Actor(SeeingSource.of_shape("a tiny SmolVLM", AutoConfig.for_model(**SHAPES["tiny-smolvlm"], **SPECIAL), 0))
    settings = {"batch_size": 32, "max_epochs": 1, "max_image_pixels": SIDE**2, "precision": "fp32"}
    coati.train_sft(coati.SFTConfig(pretrain=model, dataset=path, save_path=path.with_name("run"), **settings))
    return peak_memory(torch.device("cpu"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 10_000])
    counts = parser.parse_args().rows
    for suffix in ("jsonl", "parquet"):
        for count in counts:
            processes = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
            with tempfile.TemporaryDirectory() as folder, processes:
                processes.submit(write, path := Path(folder, f"rows.{suffix}"), count).result()
                peak = processes.submit(peak_of_an_epoch, path).result()
            print(f"{suffix}, {count:,} rows: {peak / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
