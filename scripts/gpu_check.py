"""All that one GPU can show of coati, within eight minutes and without a network: python scripts/gpu_check.py

It needs torch, transformers, peft and pytest, and takes TRL where that is present. It goes on past a failure.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TESTS = {
    "CUDA tests": ["tests/gpu/test_fast_path.py"],
    "a run learns": ["tests/gpu/test_gpu_learning.py", "-k", "not compiled"],
    "plan against peak": ["tests/gpu/test_plan.py", "-k", "not llama-7b"],
}
WORKLOADS = ("gpu-1b", "gpu-gpt2", "gpu-grpo")
TINY = "--shape tiny-llama --experience_batch_size 8 --max_input_len 8 --max_new_tokens 4 --iterations 1"
TESTS_SHARE, WORKLOAD_SHARE = 0.35, 0.15  # of the time: the most for the tests, and the least for each workload


class Row(NamedTuple):
    name: str
    status: str  # ok, skipped, FAILED or TIMED OUT
    seconds: float = 0.0
    details: str = ""
    iteration: float | None = None  # a workload's seconds


Reader = Callable[[Row, str], Row]  # fills in a row from its command's output


def run(name: str, arguments: Sequence[str], limit: float, folder: Path, read: Reader) -> Row:
    """Python with these arguments, for at most `limit` seconds. Its output goes to a file in `folder`."""
    if limit <= 0:
        return Row(name, "TIMED OUT", details="no time was left to start it")
    variables = os.environ | {"COATI_TEST_GPU": "1", "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    log, start, status = folder / f"{re.sub(r'[ ,]+', '-', name)}.log", time.monotonic(), "TIMED OUT"
    with log.open("wb") as file:
        options = {"cwd": ROOT, "env": variables, "stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen([sys.executable, "-u", *arguments], **options)
        try:
            with suppress(subprocess.TimeoutExpired):
                status = "FAILED" if process.wait(limit) else "ok"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers and workers
            process.wait()
    output = log.read_text("utf-8", "replace").strip()
    row = Row(name, status, time.monotonic() - start, output.rpartition("\n")[2][-100:])
    row = read(row, output) if status != "TIMED OUT" else row
    print(f"{name}: {row.status}", file=sys.stderr, flush=True)
    return row


def read_tests(row: Row, output: str) -> Row:
    counts = ", ".join(re.findall(r"\d+ (?:passed|failed|skipped|error)", row.details))
    notes = re.findall(r"^learned \| (.*)", output, re.MULTILINE)
    if errors := [float(error) for error in re.findall(r"\| plan ([+-][\d.]+)%", output)]:
        notes.append(f"the plan is off by {min(errors):+.0f}% to {max(errors):+.0f}%")
    status = "skipped" if row.status == "ok" and "passed" not in counts else row.status
    return row._replace(status=status, details="; ".join([counts or row.details, *notes]))


def read_timing(row: Row, output: str) -> Row:
    if row.status != "ok":
        return row
    result = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith('{"')))
    seconds = result["seconds"]["total"]
    details = f"{seconds:.2f} s an iteration, {result['peak_memory_gib']:.1f} GiB"
    details += f", warm-up {result['warm_up_seconds']:.0f} s" + ", compiled" * bool(result.get("compiled"))
    return row._replace(details=details, iteration=seconds)


def has_trl(folder: Path | None) -> bool:
    """For PPO it is looked for in a folder of its own."""
    return bool(find_spec("datasets") and ((folder / "trl").is_dir() if folder else find_spec("trl")))


def check(seconds: float, folder: Path, flags: list[str], trl_ppo: Path | None) -> list[Row]:
    """`flags` go to every workload. Without `trl_ppo`, TRL is left out."""
    deadline = time.monotonic() + seconds

    def run_tests(name: str) -> Row:
        arguments = ["-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", *TESTS[name]]
        return run(name, arguments, TESTS_SHARE * seconds, folder, read_tests)

    with ThreadPoolExecutor() as pool:  # nothing in them is timed, so they may share the card
        rows = {row.name: row for row in pool.map(run_tests, TESTS)}
    for number, name in enumerate(WORKLOADS, 1):
        limit = deadline - time.monotonic() - (len(WORKLOADS) - number) * WORKLOAD_SHARE * seconds
        arguments = ["-m", "coati", "bench", "--workload", name, "--json", *flags]
        rows[name] = run(name, arguments, limit, folder, read_timing)
    for workload in WORKLOADS:
        name, ours = f"{workload}, TRL", rows[workload].iteration
        if not trl_ppo or not has_trl(None if workload == "gpu-grpo" else trl_ppo):
            rows[name] = Row(name, "skipped", details="TRL is not here" if trl_ppo else "left out")
            continue
        arguments = ["benchmarks/versus_trl.py", workload, "--only_trl", "--trl_ppo", str(trl_ppo), *flags]
        row = run(name, arguments, deadline - time.monotonic(), folder, read_timing)
        ratio = f"; coati is {row.iteration / ours:.2f} times as fast" if row.iteration and ours else ""
        rows[name] = row._replace(details=row.details + ratio)
    return list(rows.values())


def table(rows: Sequence[Row]) -> str:
    lines = [f"{row.name:20}{row.status:11}{row.seconds:4.0f} s  {row.details}" for row in rows]
    return "\n".join([f"{'check':20}{'result':11}{'took':>6}  details", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="for everything; TRL gets what the rest leaves")
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "gpu-check", help="a folder for the logs")
    parser.add_argument("--trl_ppo", type=Path, default=ROOT / ".venv-trl-ppo", help="TRL 1.12.0's folder")
    parser.add_argument("--without_trl", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="tiny workloads, for which a CPU will do")
    options, start = parser.parse_args(), time.monotonic()
    if not options.rehearse and subprocess.call(
        [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    ):
        parser.error("torch sees no GPU. --rehearse tries the script without one.")

    options.output.mkdir(parents=True, exist_ok=True)
    flags = [*TINY.split(), "--precision", "fp32"] if options.rehearse else ["--precision", "bf16"]
    seconds = 60 * options.minutes - (time.monotonic() - start)
    rows = check(seconds, options.output, flags, None if options.without_trl else options.trl_ppo.resolve())
    text = "A rehearsal: these figures mean nothing.\n" * options.rehearse + table(rows)
    (options.output / "table.txt").write_text(text + "\n", "utf-8")
    print(f"{text}\n\nThe logs are in {options.output}.")
    sys.exit(any(row.status not in ("ok", "skipped") for row in rows))


if __name__ == "__main__":
    main()
