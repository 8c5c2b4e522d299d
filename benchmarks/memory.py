"""Bytes on each rank under each strategy, beside those that `coati plan` expects. It runs on the CPU.

    torchrun --nproc_per_node=4 benchmarks/memory.py [--loading] [CASE ...]

A case is a strategy, or a value of --frozen_models for a frozen model, with any of bf16, lora, 8bit and 4bit after
commas: fsdp,bf16,lora. Gemini always takes bf16.

It asks no engine for its figures. It notes every tensor that torch makes, in Python or not, and sorts those that live
after each backward pass of a step: what a torch optimizer holds as state is `optimizer`; what the step's passes leave
as it was is `weights` (with fp32 masters); the rest is `gradients` (with communication buffers). `resting` is all that
lives between steps. All are bytes for each parameter, on the rank that holds the most.
"""

import argparse
import ctypes
import gc
import json
import warnings
import weakref
import zlib
from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import and_
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from coati.batch import Row
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import ActorNetwork, Source, Tuning
from coati.models.families import Llama
from coati.planner import footprints
from coati.planner.shape import PlannedModel
from coati.runs.console import console
from coati.strategies import Loss, Strategy, StrategyOptions, TrainingEngine, create_strategy
from coati.strategies.colossalai import Zero2Strategy
from coati.strategies.registry import STRATEGIES
from coati.strategies.spec import OptimizerConfig
from coati.trainer.builders import spec_of

KINDS = ("weights", "gradients", "optimizer", "resting")
PLACEMENTS = ("replicate", "shard")
ADAM = OptimizerConfig(1e-3, 2)


def llama(width: int, layers: int) -> Source:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return Source.random(Llama(), built_in_tokenizer(), 0, **sizes)


class Storages(TorchDispatchMode):
    """`live` holds the memory of the tensors that were made inside it, for as long as anything else does."""

    def __init__(self) -> None:
        super().__init__()
        self.live = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # it comes back with the local shards
        with torch._C.DisableTorchFunction():  # Gemini's parameters have seen this call already
            result = operator(*arguments, **(options or {}))
        for item in result if isinstance(result, list | tuple) else [result]:
            if type(item) is torch.Tensor and item.is_cpu and not item.is_mkldnn:
                self.live.add(item.untyped_storage())
        return result

    def contents(self, world: World) -> Counter[tuple[int, int]]:
        """How often each checksum and size occurs. Engines move weights, so an address would not identify them."""
        world.gather(None)  # gloo's threads let go of the tensors that they sent last
        gc.collect()
        return Counter(map(content, list(self.live)))


def content(storage: torch.UntypedStorage) -> tuple[int, int]:
    return zlib.crc32(ctypes.string_at(storage.data_ptr(), storage.nbytes())), storage.nbytes()


def size(contents: Counter[tuple[int, int]]) -> int:
    return sum(size for _, size in contents.elements())


def bytes_in_training(engine: TrainingEngine, storages: Storages) -> dict[str, int]:
    first, *others = (engine.micro_batches([[Row.reply([token], [6, 7])]])[0] for token in (5, 8, 9))
    world, moments, samples, backward = engine.world, Counter(), [], engine.backward

    def note_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
        tensors = tree_leaves(list(optimizer.state.values()))
        moments.clear()  # a subclass's step calls the hook twice
        moments.update(content(getattr(tensor, "_local_tensor", tensor).untyped_storage()) for tensor in tensors)

    with register_optimizer_step_post_hook(note_state):
        engine.step([first], lambda log_probs, batch: Loss(-log_probs.sum() / 2))
    before = storages.contents(world)
    engine.backward = lambda loss: (backward(loss), samples.append(storages.contents(world)))
    engine.step(others, lambda log_probs, batch: Loss(-log_probs.sum() / 4))
    weights, optimizer = size(reduce(and_, samples, before - moments)), size(moments)
    return dict(
        zip(KINDS, (weights, max(map(size, samples)) - weights - optimizer, optimizer, size(before)), strict=True)
    )


def measure(strategy: Strategy, lora_rank: int, trained: bool) -> dict[str, dict[str, float]]:
    source, options = llama(128, 2), strategy.options
    spec = spec_of(ActorNetwork, source, Tuning(lora_rank))
    shape = PlannedModel("", source, "actor", trained).shape(lora_rank, options.quantize)
    gc.freeze()  # so that each collection has little to go through
    with Storages() as storages:
        if trained:
            measured = bytes_in_training(strategy.prepare(spec, ADAM), storages)
            # A CPU has nowhere to offload to, so there is no offloading to plan for.
            kind = Zero2Strategy if isinstance(strategy, Zero2Strategy) else type(strategy)
            planned = footprints.trained(shape.weights, replace(strategy.compute, offload=False), kind)
        else:
            strategy.prepare(spec).infer([Row.reply([5], [6, 7])])
            measured = dict.fromkeys(("weights", "resting"), size(storages.contents(strategy.world)))
            planned = footprints.frozen(shape.weights, strategy.compute, options.frozen_models)
    gc.unfreeze()
    fullest = max(strategy.world.gather(measured), key=lambda rank: rank["resting"])
    return {
        "measured": {kind: round(fullest[kind] / shape.parameters, 4) for kind in measured},
        "planned": {kind: round(getattr(planned, kind) / shape.parameters, 4) for kind in (*measured, "reducing")},
    }


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_while_loading(strategy: Strategy) -> list[float]:
    """How far each rank's resident memory rose, in copies of the fp32 model. On a CPU, that includes its shard."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    start = resident("VmRSS")
    engine = strategy.prepare(spec_of(ActorNetwork, llama(384, 12)), ADAM)
    rise = resident("VmHWM") - start
    whole = 4 * sum(getattr(weight, "ds_numel", weight.numel()) for weight in engine.module.parameters())
    return strategy.world.gather(round(rise / whole, 2))


def run(case: str, world: World, loading: bool) -> dict[str, object]:
    name, *marks = case.split(",")
    trained = name not in PLACEMENTS
    options = StrategyOptions(
        "bf16" if "bf16" in marks or name == "colossalai_gemini" else "fp32",
        frozen_models="replicate" if trained else name,
        quantize=next((mark for mark in marks if mark.endswith("bit")), None),
    )
    strategy = create_strategy(name if trained else None, world, options)
    row = {"case": case, **measure(strategy, 32 * ("lora" in marks), trained)}
    if loading and case in ("ddp", "fsdp", "deepspeed_zero3"):
        row["loading"] = peak_while_loading(strategy)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[name for name in STRATEGIES if name != "naive"])
    parser.add_argument("--loading", action="store_true", help="also the peak host memory while a model loads")
    flags, world = parser.parse_args(), World.join()
    warnings.simplefilter("ignore")
    for case in flags.cases:
        with console(world):
            row = run(case, World() if case.startswith("naive") else world, flags.loading)
        if world.is_main:
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
