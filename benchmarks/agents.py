"""What the endpoint costs, and what slow tools do: python benchmarks/agents.py [endpoint] [slow-32] [slow-128]

The sides take turns, each in a process of its own.
"""

import sys
from statistics import median

from versus_trl import apart

from coati.cli.parser import parse
from coati.tools.bench import bench


def with_slow_tools(samples: int) -> dict[str, str]:
    quick = f"--endpoint --shape llama-256 --experience_batch_size {samples}"
    return {"quick tools": quick, "slow tools": f"{quick} --slow_tools", "--overlap": f"{quick} --slow_tools --overlap"}


CONTESTS = {
    "endpoint": {"--tools": "", "the endpoint": "--endpoint"},
    "slow-32": with_slow_tools(32),
    "slow-128": with_slow_tools(128),
}


def compare(sides: dict[str, str], rounds: int) -> None:
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for side, flags in list(sides.items()) * rounds:
        _, config = parse(["bench", "--workload", "cpu-agent", "--precision", "fp32", *flags.split()])
        seconds[side] += apart(bench, config)["iteration_seconds"]
    first = median(next(iter(seconds.values())))
    for side, times in seconds.items():
        spread = f"{min(times):.1f}-{max(times):.1f}"
        print(f"{side:16}{median(times):.1f} s ({spread}), {median(times) / first:.2f} times the first", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CONTESTS:
        print(name)
        compare(CONTESTS[name], rounds=2 if name == "endpoint" else 1)
