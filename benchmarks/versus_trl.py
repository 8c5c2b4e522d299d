"""Seconds and memory for an iteration in coati, in TRL and in another checkout of coati. Run it with `make bench`.

Each side has a process of its own, so that its peak memory is its own. Other flags go to `coati bench`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from emulated_bf16 import emulate_bf16
from time_trl import Tuning, time_trl

from coati.cli.parser import parse
from coati.config.bench import PPO_WORKLOADS, BenchConfig
from coati.distributed.world import World
from coati.errors import UserError
from coati.strategies.precision import has_instructions
from coati.tools.bench import bench, typical
from coati.tools.bench.task import Task
from coati.tools.bench.trainers import supervised_settings
from coati.tools.bench.workload import Workload

HERE = Path(__file__).resolve().parent
SMALL, FULL_STOP = "--workload cpu-small --precision fp32", 13
CONTESTS = {
    "cpu-grpo": ("--workload cpu-grpo --precision fp32", Tuning(8)),
    "cpu-agent": ("--workload cpu-agent --precision fp32", Tuning(8)),
    "cpu-images": ("--workload cpu-images --precision fp32", Tuning(8)),
    "cpu-dpo": ("--workload cpu-dpo --precision fp32", Tuning(2)),
    "cpu-sft": ("--workload cpu-sft --precision fp32", Tuning(2)),
    "cpu-small": (SMALL, Tuning(8)),
    "cpu-small-bf16": ("--workload cpu-small --precision bf16", Tuning(8, has_masters=False)),
    "cpu-uneven": (f"{SMALL} --pretrain distilbert/distilgpt2 --stop_tokens {FULL_STOP}", Tuning(8)),
    "gpu-grpo": ("--workload gpu-grpo --precision bf16", Tuning(8, has_masters=False)),
    "gpu-gpt2": ("--workload gpu-gpt2 --precision bf16", Tuning(128)),
    "gpu-1b": ("--workload gpu-1b --precision bf16", Tuning(8, has_masters=False)),
}
MOST_LENGTH_GAP = 0.15  # between the sides' mean replies, which are sampled

Result = dict[str, Any]


def apart(work: Callable[..., Any], *arguments: Any, emulated: bool = False, path: Path | None = None) -> Any:
    """In a new process, which looks for modules in `path` first."""
    with ProcessPoolExecutor(1, get_context("spawn"), _prepare, (emulated, path)) as process:
        return process.submit(work, *arguments).result()


def _prepare(emulated: bool, path: Path | None) -> None:
    if emulated:
        emulate_bf16()
    if path:
        sys.path.insert(0, str(path))


def time_baseline(checkout: Path, config: BenchConfig, workload: Workload, flags: list[str]) -> Result:
    """PPO runs in the checkout's own `coati bench`. For DPO and SFT it gets the model and rows as files."""
    with tempfile.TemporaryDirectory() as folder:
        if workload.is_supervised:
            settings = apart(write_task, config, workload, Path(folder))
            command = [HERE / "time_checkout.py", workload.command, settings]
        else:
            command = ["-P", "-m", "coati", "bench", *flags, "--json"]
        variables = os.environ | {"PYTHONPATH": str(checkout)}
        done = subprocess.run([sys.executable, *command], env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The baseline failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def write_task(config: BenchConfig, workload: Workload, folder: Path) -> Path:
    task = Task.open(config, workload, ranks=1)
    task.source.load().save_pretrained(folder / "model")
    task.source.tokenizer.save_pretrained(folder / "model")
    settings = supervised_settings(task) | {"pretrain": str(folder / "model"), "save_path": str(folder / "run")}
    settings |= {name: getattr(config, name) for name in ("precision", "seed", "lora_rank", "micro_batch_tokens")}
    (file := folder / "settings.json").write_text(json.dumps(settings), "utf-8")
    return file


def require_same_work(side: str, ours: Result, theirs: Result, workload: Workload) -> None:
    if workload.is_supervised and sum(theirs["iteration_tokens"]) != sum(ours["iteration_tokens"]):
        raise RuntimeError(f"{side}'s steps had {theirs['iteration_tokens']} tokens, not {ours['iteration_tokens']}.")
    if abs(theirs.get("response_length", ours["response_length"]) / ours["response_length"] - 1) > MOST_LENGTH_GAP:
        raise RuntimeError(f"{side}'s replies had {theirs['response_length']} tokens, not {ours['response_length']}.")


def line(side: str, result: Result, workload: Workload) -> str:
    times = result["iteration_seconds"]
    parts = [f"{typical(times, workload):.2f} s ({min(times):.2f}-{max(times):.2f})"]
    parts += [f"{result['peak_memory_gib']:.2f} GiB", f"warm-up {result['warm_up_seconds']:.1f} s"]
    parts += [f"replies of {result['response_length']:.1f}"] if "response_length" in result else []
    return f"  {side:11}{', '.join(parts)}"


def compare(name: str, options: argparse.Namespace, extra: list[str]) -> None:
    own_flags, tuning = CONTESTS[name]
    _, config = parse(["bench", *(flags := [*own_flags.split(), *extra])])
    tuning = tuning._replace(micro_batch=options.trl_micro_batch or tuning.micro_batch)
    device = World.alone().device
    workload = Workload.of(config, device.type == "cuda")
    emulated = device.type == "cpu" and not has_instructions(config.precision, device)
    is_ppo = config.workload in PPO_WORKLOADS

    if options.only_trl:
        theirs = apart(time_trl, config, tuning, emulated=emulated, path=options.trl_ppo if is_ppo else None)
        print(json.dumps(theirs | {"seconds": {"total": typical(theirs["iteration_seconds"], workload)}}))
        return
    ours = apart(bench, config, emulated=emulated)
    print(f"\n{name}, on {ours['device']}, {workload.iterations} iterations")
    if emulated:
        print("  This CPU has no bf16 instructions, so BOTH sides multiply their bf16 matrices with those for fp32.")
    stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in ours["seconds"].items() if stage != "total")
    print(f"{line('coati', ours, workload)} ({stages}; {ours['share_of_peak']:.0%} of peak)", flush=True)

    def report(side: str, theirs: Result) -> None:
        require_same_work(side, ours, theirs, workload)
        ratio = typical(theirs["iteration_seconds"], workload) / ours["seconds"]["total"]
        print(f"{line(side, theirs, workload)}: coati is {ratio:.2f} times as fast", flush=True)

    if options.baseline and workload.command != "grpo" and not emulated:
        report("baseline", time_baseline(options.baseline, config, workload, flags))
    elif options.baseline:
        print("  A baseline runs only for PPO, DPO and SFT, and without emulation.")
    if not options.without_trl:
        theirs = apart(time_trl, config, tuning, emulated=emulated, path=options.trl_ppo if is_ppo else None)
        report(f"TRL {theirs['version']}", theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", help=f"{', '.join(CONTESTS)} (default: all that suit this machine)")
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve(), help="another checkout of coati")
    parser.add_argument("--without_trl", action="store_true")
    parser.add_argument("--only_trl", action="store_true", help="print TRL's figures alone, as JSON")
    parser.add_argument("--trl_ppo", type=Path, default=HERE.parent / ".venv-trl-ppo", help="TRL 1.12.0's folder")
    parser.add_argument("--trl_micro_batch", type=int)
    options, extra = parser.parse_known_args()
    if unknown := set(options.names) - set(CONTESTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(CONTESTS)}. The names come before any flag.")
    if options.baseline and not (options.baseline / "coati" / "__init__.py").is_file():
        parser.error(f"--baseline {options.baseline} is not a checkout of coati.")

    kind, failed = "gpu" if World.alone().device.type == "cuda" else "cpu", []
    for name in options.names or [name for name in CONTESTS if name.startswith(kind)]:
        try:
            compare(name, options, extra)
        except UserError as error:
            parser.error(str(error))
        except Exception:  # the other rows are still worth their time
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
