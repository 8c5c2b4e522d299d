"""Time and peak memory for ten times the samples in an episode. Flags go to `coati bench`."""

import json
import subprocess
import sys

import torch

SAMPLES = 128 if torch.cuda.is_available() else 16
FLAGS = f"--train_batch_size {SAMPLES} --iterations 1 --max_input_len 16 --max_new_tokens 16 --json".split()


def measure(samples: int) -> tuple[float, float]:
    command = [sys.executable, "-m", "coati", "bench", *FLAGS, *sys.argv[1:], "--experience_batch_size", str(samples)]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(f"{samples:5} samples: {result['seconds']['total']:.2f} s, {result['peak_memory_gib']:.2f} GiB")
    return result["seconds"]["total"], result["peak_memory_gib"]


(seconds, memory), (more_seconds, more_memory) = measure(SAMPLES), measure(10 * SAMPLES)
print(f"{more_seconds / seconds:.1f} times the time, and {more_memory - memory:+.2f} GiB")
