"""Choose the rollout that the settings ask for, and start its workers on the right devices."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from coati.config import RLConfig
from coati.config.placement import PlacementOptions
from coati.distributed.workers import Subprocess, Worker, results
from coati.distributed.world import World
from coati.errors import UserError, require_extra
from coati.rollout.base import Rollout
from coati.rollout.native import NativeRollout
from coati.rollout.remote import NativeGenerator, RemoteRollout
from coati.rollout.vllm import VllmGenerator, VllmOptions
from coati.strategies import Strategy, StrategyOptions, TrainingEngine
from coati.strategies.spec import ModelSpec


def check_rollout(config: PlacementOptions, world: World, workers: Mapping[str, Sequence[Worker]]) -> None:
    """Refuse what cannot work, before any model is loaded."""
    if config.rollout == "vllm":
        require_extra("vllm", "--rollout vllm")
    if config.overlap and world.device.type == "cuda" and not _has_own_devices(config, workers):
        cure = "Give --rollout_gpus, or a rollout group in --placement"
        raise UserError(f"--overlap generates during the update, so it needs GPUs of its own. {cure}.")
    if config.rollout_gpus and world.device.type != "cuda":
        raise UserError("--rollout_gpus is given, but this run has no GPU. Leave it out.")


def start_rollout(
    config: RLConfig,
    strategy: Strategy,
    spec: ModelSpec,
    actor: TrainingEngine,
    context: int,
    workers: Mapping[str, Sequence[Worker]],
    resources: ExitStack,
    init_worker: Callable[..., None],
) -> Rollout:
    """Start the run's rollout. `workers` are Ray's, by role. Processes that are started here end with `resources`."""
    world, compute, is_separate = actor.world, strategy.compute, _has_own_devices(config, workers)
    if config.rollout == "native" and not is_separate and not config.overlap:
        return NativeRollout(actor)
    if "rollout" in workers:
        engines = list(workers["rollout"]) if world.is_main else []
    else:
        engines = _spawn(config, world, resources, init_worker)
    if config.rollout == "native":
        options = StrategyOptions(strategy.precision, compute.micro_batch_tokens)
        return RemoteRollout(actor, engines, partial(NativeGenerator, spec, options))
    sleeps, share = world.device.type == "cuda" and not is_separate, config.vllm_share(is_separate)
    vllm = VllmOptions(compute.dtype, context, config.tensor_parallel, share, sleeps, config.trust_remote_code)
    return RemoteRollout(actor, engines, partial(VllmGenerator, spec, vllm))


def engine_devices(places: list[tuple[str, str]], rank: int, given_gpus: list[str], size: int) -> list[list[str]]:
    """List the GPUs of each engine that this rank starts. `places` has each rank's host and GPU ("" on a CPU)."""
    here = [number for number, (host, _) in enumerate(places) if host == places[rank][0]]
    gpus = [places[number][1] for number in here]
    if shared := set(given_gpus) & set(gpus):
        raise UserError(f"--rollout_gpus has GPU {min(shared)}, which a rank trains on. Name others, or start fewer.")
    if given_gpus:
        return [given_gpus[start : start + size] for start in range(0, len(given_gpus), size) if rank == here[0]]
    if len(here) % size:
        raise UserError(f"--tensor_parallel {size} does not divide the {len(here)} ranks on a host. Change it.")
    return [gpus[start : start + size] for start in range(0, len(here), size) if rank == here[start]]


def _spawn(config: RLConfig, world: World, resources: ExitStack, init_worker: Callable[..., None]) -> list[Worker]:
    workers, variables = list[Worker](), {}
    if config.overlap and world.device.type == "cpu":  # with more threads than cores, both sides would crawl
        threads = torch.get_num_threads()
        variables["OMP_NUM_THREADS"] = str(max(1, threads // 2))
        torch.set_num_threads(threads - threads // 2)
        resources.callback(torch.set_num_threads, threads)
    places = world.gather((socket.gethostname(), _gpu_of(world)))
    with world.sync_errors():
        for gpus in engine_devices(places, world.rank, list(map(str, config.rollout_gpus)), config.tensor_parallel):
            name = f"Rollout engine {len(workers)} of rank {world.rank}"
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(filter(None, gpus))
            workers.append(worker := Subprocess(name, variables))
            resources.callback(worker.close)
        results(worker.submit(init_worker, config.plugin) for worker in workers)
    return workers


def _gpu_of(world: World) -> str:
    if world.device.type != "cuda":
        return ""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[world.device.index].strip() if visible else str(world.device.index)


def _has_own_devices(config: PlacementOptions, workers: Mapping[str, Sequence[Worker]]) -> bool:
    return bool(config.rollout_gpus) or "rollout" in workers
