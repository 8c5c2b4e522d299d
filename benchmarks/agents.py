"""`cpu-agent` with --tools, through the endpoint, and with slow tools: python benchmarks/agents.py

Any flags go to `coati bench`. The sides take turns, each in a process of its own.
"""

import sys
from statistics import median

from versus_trl import apart

from coati.cli.parser import parse
from coati.tools.bench import bench

SIDES = {
    "--tools": "",
    "the endpoint": "--endpoint",
    "slow tools": "--endpoint --slow_tools",
    "slow tools, with --overlap": "--endpoint --slow_tools --overlap",
}
ROUNDS = 2


def main() -> None:
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    for side, flags in list(SIDES.items()) * ROUNDS:
        _, config = parse(["bench", "--workload", "cpu-agent", "--precision", "fp32", *flags.split(), *sys.argv[1:]])
        seconds[side] += apart(bench, config)["iteration_seconds"]
    for side, times in seconds.items():
        ratio = median(times) / median(seconds["--tools"])
        print(f"{side:28}{median(times):.1f} s ({min(times):.1f}-{max(times):.1f}), {ratio:.2f} times the first")


if __name__ == "__main__":
    main()
