"""A GRPO iteration with uneven replies in several families, over a Llama's of their size. Flags go to `coati bench`."""

import sys
from dataclasses import replace

from coati.cli.parser import parse
from coati.config.bench import FAMILY_SHAPES
from coati.tools.bench import bench

if __name__ == "__main__":
    _, config = parse(["bench", "--workload", "cpu-families", "--precision", "fp32", *sys.argv[1:]])
    llama, *others = FAMILY_SHAPES
    seconds = {}
    for shape in (llama, *([config.shape] if config.shape else others)):
        result = bench(replace(config, shape=shape))
        seconds[shape] = result["seconds"]["total"]
        ratio = f"{seconds[shape] / seconds[llama]:.2f} times the Llama's"
        print(f"{shape:12}{seconds[shape]:6.2f} s, replies of {result['response_length']:.1f}: {ratio}", flush=True)
