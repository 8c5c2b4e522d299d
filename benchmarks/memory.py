"""Bytes on each rank under each strategy, and peak host memory while loading. It runs on the CPU.

    torchrun --nproc_per_node=4 benchmarks/memory.py [--precision bf16] [STRATEGY ...]

It asks no engine for its figures. It finds every live tensor after each backward pass of a step, and sorts them:
what a torch optimizer holds as state is `optimizer`; what appeared or changed in the backward pass is `gradients`
(with communication buffers); the rest is `weights` (with fp32 masters). Each is the most on any rank.
"""

import argparse
import gc
import json
import warnings
import zlib
from functools import partial
from pathlib import Path

import torch

from coati.batch import Row
from coati.distributed import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import Actor, Source
from coati.models.families import Llama
from coati.recipes.console import console
from coati.spec import ModelSpec, OptimizerConfig
from coati.strategies import Strategy, StrategyOptions, create_strategy
from coati.strategies.registry import STRATEGIES
from coati.trainer.sft import LikelihoodLoss

Storages = dict[int, torch.UntypedStorage]


def llama(width: int, layers: int) -> ModelSpec:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return ModelSpec(partial(Actor, Source.random(Llama(), built_in_tokenizer(), 0, **sizes)))


def storages_of(tensors: list[torch.Tensor]) -> Storages:
    with torch._C.DisableTorchFunction():
        local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
        storages = [tensor.untyped_storage() for tensor in local if type(tensor).__name__ != "FakeTensor"]
    return {storage.data_ptr(): storage for storage in storages if storage.device.type == "cpu" and storage.nbytes()}


def live(kind: type) -> list:
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def live_storages() -> Storages:
    gc.collect()
    tensors = live(torch.Tensor)
    return storages_of(tensors + [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None])


def checksum(storage: torch.UntypedStorage) -> int:
    return zlib.crc32(torch.empty(0, dtype=torch.uint8).set_(storage).numpy())


def bytes_per_parameter(strategy: Strategy) -> dict[str, float]:
    gc.freeze()  # hides all that exists so far from the search for tensors
    engine = strategy.prepare(llama(64, 8), OptimizerConfig(1e-3, 2))
    parameters = sum(weight.numel() for _, weight in engine.named_weights())
    first, *others = (engine.micro_batches([[Row.reply([token], [6, 7])]])[0] for token in (5, 8, 9))
    engine.step([first], LikelihoodLoss(2))
    before, backward, samples = {checksum(storage) for storage in live_storages().values()}, engine.backward, []

    def backward_then_measure(loss: torch.Tensor) -> None:
        backward(loss)
        states = [state for optimizer in live(torch.optim.AdamW) for state in optimizer.state.values()]
        optimizer = storages_of([value for state in states for value in state.values() if torch.is_tensor(value)])
        samples.append(sizes := dict.fromkeys(("weights", "gradients", "optimizer"), 0))
        for address, storage in live_storages().items():
            kind = "optimizer" if address in optimizer else "weights" if checksum(storage) in before else "gradients"
            sizes[kind] += storage.nbytes()

    engine.backward = backward_then_measure
    engine.step(others, LikelihoodLoss(4))
    everywhere = [sizes for rank in strategy.world.gather(samples) for sizes in rank]
    return {kind: round(max(sizes[kind] for sizes in everywhere) / parameters, 2) for kind in everywhere[0]}


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_while_loading(strategy: Strategy) -> list[float]:
    """How far each rank's resident memory rose, in copies of the fp32 model. On a CPU, that includes its shard."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    start = resident("VmRSS")
    engine = strategy.prepare(llama(384, 12), OptimizerConfig(1e-3, 2))
    rise = resident("VmHWM") - start
    size = 4 * sum(getattr(weight, "ds_numel", weight.numel()) for weight in engine.module.parameters())
    return strategy.world.gather(round(rise / size, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strategies", nargs="*", default=[name for name in STRATEGIES if name != "naive"])
    parser.add_argument("--precision", default="fp32", help="Gemini always takes bf16")
    flags, world = parser.parse_args(), World.join()
    warnings.simplefilter("ignore")
    for name in flags.strategies:
        with console(world):
            precision = "bf16" if name == "colossalai_gemini" else flags.precision
            strategy = create_strategy(name, world, StrategyOptions(precision))
            row = {"strategy": name, "precision": precision, **bytes_per_parameter(strategy)}
            if name in ("ddp", "fsdp", "deepspeed_zero3"):
                row["loading"] = peak_while_loading(strategy)
        if world.is_main:
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
