"""Hugging Face Accelerate, under `accelerate launch`."""

import json
import logging
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from coati.errors import UserError, brief
from coati.strategies.base import Strategy
from coati.strategies.compute import Compute, StrategyOptions
from coati.strategies.naive import DDPEngine
from coati.strategies.spec import ModelSpec, OptimizerConfig
from coati.strategies.training import TrainingEngine

log = logging.getLogger(__name__)


class AccelerateEngine(DDPEngine):
    def __init__(self, module: nn.Module, compute: Compute, config: OptimizerConfig, accelerator: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate knows no other name
            super().__init__(module, compute, config, accelerator.prepare_model(module))
        self.accelerator = accelerator

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss * self.accelerator.gradient_accumulation_steps)  # which it divides by


class AccelerateStrategy(Strategy):
    name = "accelerate"

    def wrap(self, model: ModelSpec, optimizer: OptimizerConfig) -> TrainingEngine:
        from accelerate import Accelerator, DistributedDataParallelKwargs

        ddp = DistributedDataParallelKwargs(
            broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=model.may_skip_parameters
        )
        # The engine does its own autocast and loss scaling, so that they are the same under every strategy.
        accelerator = Accelerator(cpu=self.world.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp])
        if accelerator.num_processes != self.world.size:
            counts = f"Accelerate sees {accelerator.num_processes} processes, but {self.world.size} are running"
            raise UserError(f"{counts}. Start the run with `accelerate launch --config_file`.")
        return AccelerateEngine(self.build(model), self.compute, optimizer, accelerator)


def delegate(options: StrategyOptions) -> tuple[str, StrategyOptions]:
    """The strategy and options that the launcher's config stands for.

    Accelerate's DeepSpeed plug-in drives only the first model prepared, and its FSDP plug-in would replace coati's
    loading and generation. So those configs go to coati's own strategies for the same engines.
    """
    environment, name, offload = os.environ, "accelerate", False
    precision = environment.get("ACCELERATE_MIXED_PRECISION", "auto").replace("no", "fp32")
    if environment.get("ACCELERATE_USE_DEEPSPEED") == "true":
        stage, optimizer, parameters = _deepspeed_settings()
        parameters = parameters if stage == "3" else "none"  # as in DeepSpeed itself
        name, offload = f"deepspeed_zero{stage}", "cpu" in (optimizer, parameters)
        if stage not in ("1", "2", "3") or not {optimizer, parameters} <= {"cpu", "none"}:
            raise UserError("--strategy accelerate: set zero_stage to 1, 2 or 3, and offload to cpu or none.")
        if parameters == "cpu":
            log.warning(
                "offload_param_device: coati's ZeRO-3 offloads the fp32 weights and the optimizer's state, but keeps "
                "its working shards on the GPU. To offload those too, use --strategy fsdp with --offload."
            )
    elif environment.get("ACCELERATE_USE_FSDP") == "true":
        name, offload = "fsdp", environment.get("FSDP_OFFLOAD_PARAMS") == "true"
    if name != "accelerate":
        log.info("Accelerate's config asks for %s, which coati drives itself.", name)
    if options.precision == "auto" and precision not in ("auto", "fp32", "bf16", "fp16"):
        raise UserError(f"--strategy accelerate: mixed_precision is {precision}. Set it to no, bf16 or fp16.")
    precision = precision if options.precision == "auto" else options.precision
    return name, replace(options, precision=precision, offload=options.offload or offload)


def _deepspeed_settings() -> tuple[str, str, str]:
    """The ZeRO stage, and where the optimizer and the parameters are offloaded to. "auto" defers to the launcher."""
    file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    names = {"ZERO_STAGE": "2", "OFFLOAD_OPTIMIZER_DEVICE": "none", "OFFLOAD_PARAM_DEVICE": "none"}
    given = launched = [os.environ.get(f"ACCELERATE_DEEPSPEED_{name}", default) for name, default in names.items()]
    if file != "none":
        try:
            zero = json.loads(Path(file).read_text("utf-8")).get("zero_optimization", {})
            devices = [zero.get(f"offload_{part}", {}).get("device", "none") for part in ("optimizer", "param")]
        except (OSError, ValueError, AttributeError) as error:
            raise UserError(f"--strategy accelerate: {file} cannot be read: {brief(error)}. Fix that file.") from None
        given = [zero.get("stage", 0), *devices]
    stage, optimizer, parameters = (str(b if a == "auto" else a).lower() for a, b in zip(given, launched, strict=True))
    return stage, optimizer, parameters
