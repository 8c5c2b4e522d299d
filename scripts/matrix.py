"""The cells behind test_ci.sh. Cells with as many ranks share a launch, which starts again after a cell fails."""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path

from coati.distributed.workers import torchrun_here
from coati.embedded import helpdesk

ACTORS = ("gpt2", "bloom", "opt", "llama", "roberta")
ZERO2, GEMINI = "colossalai_zero2", "colossalai_gemini"


@dataclass(frozen=True)
class Cell:
    name: str
    ranks: int
    arguments: tuple[object, ...]
    needs: str | None = None


def cells(scratch: Path) -> list[Cell]:
    def given(flag: str, variable: str, default: Path | None = None) -> tuple[object, ...]:
        value = os.environ.get(variable) or default
        return (flag, value) if value else ()

    ppo = (
        *("ppo", *given("--prompt_dataset", "PROMPT_PATH"), "--max_datasets_size", 16),
        *given("--pretrain_dataset", "PRETRAIN_DATASET", scratch / "ptx.jsonl"),
        *("--num_episodes", 1, "--num_collect_steps", 2, "--num_update_steps", 1, "--experience_batch_size", 2),
        *("--train_batch_size", 2, "--ptx_batch_size", 1, "--max_input_len", 96, "--max_seq_len", 512),
        *("--max_new_tokens", 8, "--eval_dataset", scratch / "ptx.jsonl"),
    )
    sft = ("sft", *given("--dataset", "SFT_DATASET"), "--max_datasets_size", 32, "--batch_size", 2, "--use_wandb")
    shapes = {
        "log_sig/hh-rlhf": ("--dataset", scratch / "hh-rlhf", "--subset", "harmless-base"),
        "log_exp/rm-static": ("--dataset", scratch / "rm-static"),
    }
    found = []
    for family, strategy in product(ACTORS, ("naive", "ddp", GEMINI, ZERO2)):
        found.append(Cell(f"ppo/{family}/{strategy}", 2, (*ppo, "--model", family, "--strategy", strategy)))
    for family, (shape, data) in product(("opt", "gpt2", "bloom", "deberta", "roberta"), shapes.items()):
        how = ("--loss_fn", shape.partition("/")[0], "--test", "True", "--strategy", ZERO2, "--model", family)
        found.append(Cell(f"reward/{family}/{shape}", 2, ("reward", *data, *how)))
    for strategy, family in ((ZERO2, "opt"), (GEMINI, "gpt2")):
        judge = f"reward/{family}/log_sig/hh-rlhf"
        how = (
            "--model",
            family,
            "--strategy",
            strategy,
            "--rm_pretrain",
            scratch / judge,
            "--rm_path",
            scratch / judge,
        )
        found.append(Cell(f"ppo-from-reward/{family}/{strategy}", 2, (*ppo, *how), needs=judge))
    for family, strategy, rank in product(("bloom", "gpt2", "opt"), (ZERO2, "ddp"), (0, 4)):
        how = ("--model", family, "--strategy", strategy, "--lora_rank", rank, "--accumulation_steps", 2)
        found.append(Cell(f"sft/{family}/{strategy}/{'lora' if rank else 'full'}", 4, (*sft, *how)))
    return found


def write_data(scratch: Path) -> None:
    """The embedded rows, in the shapes and folder layouts of Anthropic/hh-rlhf and Dahoas/rm-static."""
    pairs, files = helpdesk.pair_rows(held_out=True), {"ptx.jsonl": helpdesk.sft_rows(4)}
    for split, rows in (("train", pairs[:120]), ("test", pairs[120:])):
        static = [
            {"prompt": f"\n\nHuman: {row['instruction']}\n\nAssistant:", "response": f" {row['chosen']}"}
            | {side: f" {row[side]}" for side in ("chosen", "rejected")}
            for row in rows
        ]
        files[f"rm-static/{split}.jsonl"] = static
        whole = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in static]
        files[f"hh-rlhf/harmless-base/{split}.jsonl"] = whole
    for name, rows in files.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def has_passed(folder: Path) -> bool:
    """The run finished, left weights, and every step had a finite gradient that was not zero."""
    if not (folder / "model.safetensors").exists():
        return False
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text("utf-8").splitlines()]
    finished = json.loads((folder / "run.json").read_text("utf-8"))["status"] == "finished"
    return finished and all(step["grad_norm"] for step in steps)


def launch(waiting: list[Cell], scratch: Path) -> None:
    gpus = len(re.findall(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")))
    ranks = min(waiting[0].ranks, gpus or waiting[0].ranks)
    while waiting:
        commands = [list(map(str, (*cell.arguments, "--save_path", scratch / cell.name))) for cell in waiting]
        (scratch / "commands.json").write_text(json.dumps(commands), "utf-8")
        worker = [Path(__file__).with_name("run_commands.py"), scratch / "commands.json"]
        command = [sys.executable, *torchrun_here(ranks), *worker]
        environment = {**os.environ, "HF_DATASETS_CACHE": str(scratch / "cache")}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode == 0:
            return
        failed = next((i for i, cell in enumerate(waiting) if not has_passed(scratch / cell.name)), len(waiting) - 1)
        (scratch / waiting[failed].name / "model.safetensors").unlink(missing_ok=True)
        print(f"--- {waiting[failed].name} failed ---\n{done.stderr[-6000:]}", file=sys.stderr)
        waiting = waiting[failed + 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(prog="test_ci.sh")
    parser.add_argument("scratch", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="run only the cells that match")
    parser.add_argument("--list", action="store_true", help="name the cells without running them")
    flags = parser.parse_intermixed_args()
    matching = [cell for cell in cells(flags.scratch) if flags.pattern.search(cell.name)]
    chosen = [cell for cell in cells(flags.scratch) if any(cell.name in (m.name, m.needs) for m in matching)]
    if not chosen:
        parser.error("no cell matches the pattern; --list names them")
    if flags.list:
        print("\n".join(cell.name for cell in chosen))
        return
    write_data(flags.scratch)
    for ranks, group in groupby(chosen, key=lambda cell: cell.ranks):
        print(f"Running the cells for {ranks} ranks...", flush=True)
        launch(list(group), flags.scratch)
    passed = [has_passed(flags.scratch / cell.name) for cell in chosen]
    for cell, ok in zip(chosen, passed, strict=True):
        print(f"{cell.name:48}{'ok' if ok else 'FAILED'}")
    print(f"{sum(passed)} of {len(chosen)} cells passed.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
