"""How fast an update reaches a rollout process: python benchmarks/weights.py [--gigabytes 1] [--precision fp32]

It times the trainer's own way of sending, from the actor's weights until the other process has them in its model.
"""

import argparse
import statistics
import time
from contextlib import closing
from functools import partial

import torch

from coati.distributed.workers import Subprocess
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import ActorNetwork, Source
from coati.models.families import family_named
from coati.rollout import NativeRollout, Sampling
from coati.rollout.remote import NativeGenerator, RemoteRollout
from coati.strategies import StrategyOptions, create_strategy
from coati.strategies.precision import DTYPES
from coati.strategies.spec import ModelSpec, OptimizerConfig

WIDTH = 1024
BLOCK = 16 * WIDTH**2  # parameters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="about so much is sent")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--updates", type=int, default=5)
    flags = parser.parse_args()

    value_bytes = DTYPES[flags.precision].itemsize
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 8, "num_key_value_heads": 8}
    sizes["num_hidden_layers"] = max(1, round(flags.gigabytes * 1e9 / (BLOCK * value_bytes)))
    source = Source.random(family_named("llama", "--model"), built_in_tokenizer(), 0, **sizes)
    spec, options = ModelSpec(partial(ActorNetwork, source)), StrategyOptions(flags.precision)
    actor = create_strategy("naive", World.alone(), options).prepare(spec, OptimizerConfig(0, 1))
    gigabytes = sum(weight.numel() for weight in actor.trainable.values()) * value_bytes / 1e9

    with closing(Subprocess("The rollout engine", {})) as worker:
        rollout, rates = RemoteRollout(actor, [worker], partial(NativeGenerator, spec, options)), []
        for _ in range(1 + flags.updates):
            with torch.no_grad():
                for weight in actor.trainable.values():
                    weight.mul_(1.05)
            actor.steps += 1
            start = time.perf_counter()
            rollout.send_weights()
            rates.append(gigabytes / (time.perf_counter() - start))
        request = [[5, 6, 7]], [0], Sampling(1, frozenset())
        [got], [wanted] = rollout.generate(*request), NativeRollout(actor).generate(*request)
    tolerance = 1e-4 if flags.precision == "fp32" else 0.1
    torch.testing.assert_close(got.entropies, wanted.entropies, atol=tolerance, rtol=0)  # they did arrive

    first, *later = rates
    spread = f"{min(later):.2f}-{max(later):.2f}; the first update {first:.2f}"
    print(f"{gigabytes:.2f} GB in {flags.precision} on {actor.world.device}: ", end="")
    print(f"{statistics.median(later):.2f} GB/s ({spread})")


if __name__ == "__main__":
    main()
