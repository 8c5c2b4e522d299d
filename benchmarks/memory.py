"""Bytes on each rank under each strategy, beside those that `coati plan` expects. It runs on the CPU.

    torchrun --nproc_per_node=4 benchmarks/memory.py [--host FOLDER] [CASE ...]

A case is a strategy, or a value of --frozen_models for a frozen model, with any of bf16, lora, 8bit and 4bit after
commas: fsdp,bf16,lora. Gemini always takes bf16.

It asks no engine for its figures. It notes every tensor that torch makes, in Python or not, and sorts those that live
after each backward pass of a step: what a torch optimizer holds as state is `optimizer`; what the step's passes leave
as it was is `weights` (with fp32 masters); the rest is `gradients` (with communication buffers). `resting` is all that
lives between steps. All are bytes for each parameter, on the rank that holds the most.

With --host it measures the resident memory of all ranks instead, as they load, save, resume and export a large model.
"""

import argparse
import ctypes
import gc
import json
import shutil
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import and_
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from coati.assembly.builders import spec_of
from coati.batch import Row
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import ActorNetwork, Source, Tuning
from coati.models.families import Llama
from coati.planner import footprints
from coati.planner.shape import PlannedModel
from coati.runs.checkpoints import Checkpoints, export_model, load_checkpoint, save_checkpoint
from coati.runs.console import console
from coati.strategies import Loss, Strategy, StrategyOptions, TrainingEngine, create_strategy
from coati.strategies.colossalai.zero2 import Zero2Strategy
from coati.strategies.registry import STRATEGIES
from coati.strategies.spec import OptimizerConfig
from coati.strategies.state import counters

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


def peak_during(work: Callable[[], object], world: World) -> int:
    """The sum of the ranks' highest resident memory, which is at least what they ever hold together."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    work()
    return sum(world.gather(resident("VmHWM")))


def host_peaks(strategy: Strategy, lora_rank: int, model: Path) -> dict[str, float]:
    """Resident memory of all ranks together at each stage's peak, above that between steps, in bf16 copies."""
    world, spec = strategy.world, spec_of(ActorNetwork, Source.open(model, "--host"), Tuning(lora_rank))
    engines, checkpoints = {}, Checkpoints(folder := model.with_name("run"))
    rows = [[Row.reply([5], [6, 7])]]

    def step() -> None:
        engines["actor"].step(engines["actor"].micro_batches(rows), lambda log_probs, _: Loss(-log_probs.sum()))

    def resume() -> None:
        state = {"engines": {"actor": counters(engines["actor"])}}
        load_checkpoint(engines, state, checkpoints.newest() if world.is_main else None)

    stages = {
        "loading": lambda: engines.update(actor=strategy.prepare(spec, ADAM)),
        "first step": step,
        "training": step,
        "resting": lambda: None,
        "saving": lambda: save_checkpoint(engines, checkpoints, 1, {}, keep=1),
        "resuming": resume,
        "exporting": lambda: export_model(spec, engines["actor"], folder / "export"),
    }
    peaks = {name: peak_during(work, world) for name, work in stages.items()}
    resting, copy = peaks.pop("resting"), (model / "model.safetensors").stat().st_size
    if world.is_main:
        shutil.rmtree(folder)
    return {name: round((peak - resting) / copy, 2) for name, peak in peaks.items() if name != "first step"}


def save_random_model(folder: Path, layers: int) -> None:
    """A Llama in bf16. With 20 layers it has 0.57 billion parameters."""
    sizes = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_key_value_heads": 10}
    config = AutoConfig.for_model("llama", vocab_size=32000, num_hidden_layers=layers, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    built_in_tokenizer().save_pretrained(folder)


def run(case: str, world: World, model: Path | None) -> dict[str, object]:
    name, *marks = case.split(",")
    trained = name not in PLACEMENTS
    options = StrategyOptions(
        "bf16" if "bf16" in marks or name == "colossalai_gemini" else "fp32",
        frozen_models="replicate" if trained else name,
        quantize=next((mark for mark in marks if mark.endswith("bit")), None),
    )
    strategy = create_strategy(name if trained else None, world, options)
    rank = 32 * ("lora" in marks)
    return {"case": case, **(host_peaks(strategy, rank, model) if model else measure(strategy, rank, trained))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[name for name in STRATEGIES if name != "naive"])
    parser.add_argument("--host", type=Path, help="measure resident memory instead, with files in this empty folder")
    parser.add_argument("--layers", type=int, default=20, help="of the model that --host measures")
    flags, world = parser.parse_args(), World.join()
    warnings.simplefilter("ignore")
    model = flags.host and flags.host / "model"
    if model and world.is_main and not model.exists():
        save_random_model(model, flags.layers)
    world.gather(None)
    for case in flags.cases:
        with console(world):
            row = run(case, World() if case.startswith("naive") else world, model)
        if world.is_main:
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
