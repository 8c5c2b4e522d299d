"""What the endpoint costs, and what slow tools do: python benchmarks/agents.py [endpoint] [slow]

The sides take turns, each in a process of its own.
"""

import sys
from statistics import median

from versus_trl import apart

from coati.cli.parser import parse
from coati.tools.bench import bench

MANY = "--endpoint --shape llama-256 --experience_batch_size 128"
CONTESTS = {
    "endpoint": {"--tools": "", "the endpoint": "--endpoint"},
    "slow": {
        "quick tools": MANY,
        "slow tools": f"{MANY} --slow_tools",
        "with --overlap": f"{MANY} --slow_tools --overlap",
    },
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
        compare(CONTESTS[name], rounds=2 if name == "endpoint" else 1)
