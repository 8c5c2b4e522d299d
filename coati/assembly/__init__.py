"""Put a run together: check its arguments, resolve its settings, and load its models and rewards."""

import copy
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from coati.assembly.builders import spec_of, with_own_tokenizer
from coati.config import TrainConfig
from coati.data import Codec
from coati.models import Model, Network, RewardModel, Source
from coati.models.lengths import is_built_in_task
from coati.models.vision import check_tower_can_be_trained
from coati.planner.images import NO_IMAGES, RowImages, Size
from coati.planner.jobs import TRAINED_ROLES, budget_that_fits, check_quantized, tunings_of
from coati.runs.launch import RemoteWorkers
from coati.runs.run import Export
from coati.strategies import Engine, Strategy, StrategyOptions
from coati.strategies.registry import reconfigured
from coati.strategies.remote import RemoteStrategy
from coati.strategies.spec import OptimizerConfig

log = logging.getLogger(__name__)

WORTH_COMPILING_SECONDS = 900  # compiling takes a minute or two, and saves about a quarter of a GPU's time


class Assembly:
    """A run's models, on their way from sources to engines.

    Each goes by its role: `model` in supervised training, or `actor`, `critic`, `teacher`, `reward 1` and so on.
    """

    def __init__(
        self, strategy: Strategy, models: Mapping[str, Model], config: TrainConfig, bare_models: bool = False
    ) -> None:
        """This loads no weights and does not talk to other ranks, so it may fail on one rank alone."""
        options: dict[str, Any] = {setting.name: getattr(config, setting.name) for setting in fields(StrategyOptions)}
        self.strategy = reconfigured(strategy, StrategyOptions(**options))
        self.strategy.check_compiling(config.compile)
        self.models, self.config, self.world = models, config, strategy.world
        self.main_role = next(iter(models))
        if not is_built_in_task(config, models[self.main_role].source):
            self.world.require_enough_gpus()
        elif self.world.lacks_gpus:
            log.warning("There are fewer GPUs than processes, so the built-in task runs on the CPU.")
        self.sources = _copied_sources(models, config)
        if bare_models:
            self.sources = {role: source.bare() for role, source in self.sources.items()}
        self.tunings = tunings_of(config, models)
        check_quantized(config, models)
        if config.train_vision:
            check_tower_can_be_trained(self.source)
        if self.source.reads_images and (config.train_vision or config.max_image_pixels):
            _ = self.source.processor  # even a run without images needs it then, so a fault should show now
        self.workers: RemoteWorkers = {}  # those of each model that lives elsewhere
        self.exports: dict[str, Export] = {}  # by sub-folder
        self.compiled: bool | None = config.compile if config.compile or self.world.device.type == "cuda" else False
        self._remote: list[RemoteStrategy] = []

    @property
    def source(self) -> Source:
        """The source of the model that the run is for."""
        return self.sources[self.main_role]

    def fit_in_memory(self, config: TrainConfig, longest: int, image_sizes: Sequence[Size]) -> int:
        """Choose the most tokens in one pass, or refuse a run that cannot fit.

        `config` is the resolved one, and `longest` is the length of the data's longest row or prompt.
        `image_sizes` are those of one row's images.
        """
        world, strategy = self.world, self.strategy
        # The plan must know whether the user limited the replies, because the default limit is rarely reached.
        asked = {name: getattr(self.config, name) for name in ("max_new_tokens",) if hasattr(config, name)}
        budget = None
        with world.sync_errors():
            if world.is_main:
                images = RowImages.of(self.source.processor, image_sizes) if image_sizes else NO_IMAGES
                budget = budget_that_fits(self.models, replace(config, **asked), world, longest, images)
        budget = world.from_main(budget)
        if budget and budget < strategy.compute.micro_batch_tokens:
            log.info("Passes have at most %d tokens, so that the run fits. --micro_batch_tokens overrides.", budget)
            strategy.limit_passes(budget)
        return strategy.compute.micro_batch_tokens

    def use_template(self, codec: Codec) -> None:
        """Let the export stop at the chat template's end tokens, and say how its replies are read."""
        self.sources[self.main_role] = replace(self.source, turn_ends=codec.stop_tokens)
        if not self.source.classifies:
            codec.reader.save_response_template()

    def prepare(self, role: str, network: Callable[..., Network], optimizer: OptimizerConfig, steps: int) -> Any:
        """Load a model to train for `steps` optimizer steps, and give its engine."""
        model = self.models[role]
        if model.trained_in is not None:
            log.warning(
                "The %s starts again from %s. What it learnt is in %s.", role, model.source.label, model.trained_in
            )
        spec = spec_of(network, self.sources[role], self.tunings[role])
        engine: Any = self.strategy_for(role).prepare(spec, replace(optimizer, total_steps=steps))
        self.exports["" if role == self.main_role else role] = Export(spec, engine)
        self.attach(role, engine)
        return engine

    def attach(self, role: str, engine: object) -> None:
        """Let callbacks reach the live module."""
        module = engine.module if isinstance(engine, Engine) else None
        self.models[role].network = module if isinstance(module, Network) else None

    def strategy_for(self, group: str) -> Strategy | RemoteStrategy:
        """The strategy of the model that --placement calls `group`. It is this rank's, unless that lives elsewhere."""
        if group not in self.workers:
            return self.strategy
        options = replace(self.strategy.options, precision=self.strategy.precision)
        name, timeout = self.config.strategy, self.config.distributed_timeout
        self._remote.append(RemoteStrategy(self.world, self.workers[group], name, options, group, timeout))
        return self._remote[-1]

    def frozen_strategy_for(self, group: str, quantize: str | None) -> Strategy | RemoteStrategy:
        """The same for a teacher or a reward model, which has a quantization flag of its own."""
        strategy = copy.copy(self.strategy_for(group))
        strategy.options = replace(strategy.options, quantize=quantize)
        return strategy

    def compile(self) -> bool:
        self.compiled = self.strategy.compile() + sum(strategy.compile() for strategy in self._remote) > 0
        return self.compiled

    def compile_if_it_pays(self, seconds: float, step: int, total_steps: int) -> bool:
        """Compile if the run is long, and say whether that was decided now. The first step is too slow to judge by."""
        if self.compiled is not None or step < 2:
            return False
        pays = self.world.from_main(seconds * (total_steps - step) > WORTH_COMPILING_SECONDS)
        self.compiled = pays and self.compile()
        return True

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """What a resumed run must find unchanged: for each role, a name for messages and a hash."""
        found = {role: {"name": source.label, "hash": source.fingerprint()} for role, source in self.sources.items()}
        for role, tuning in self.tunings.items():
            found[f"{role}'s adapter"] = {"name": f"the {role}'s LoraConfig", "hash": _hash_of(tuning.lora)}
        return found

    def summary(self, config: TrainConfig) -> str:
        return f"{config.strategy}, {config.precision}, {self.world.size} x {self.world.device.type}, lr {config.lr:g}"

    def note_export(self, path: Path) -> None:
        for role in self.tunings:
            self.models[role].trained_in = path
        if isinstance(self.models[self.main_role].settings.get("pretrain"), torch.nn.Module):
            log.info("A copy was trained, so the model that you passed is as it was. Load the result from %s.", path)


def _copied_sources(models: Mapping[str, Model], config: TrainConfig) -> dict[str, Source]:
    """Copies, so that the run's chat template does not stay on the user's models. Shared tokenizers stay shared."""
    sources = {
        role: _source_of(model, role).with_image_limit(config.max_image_pixels) for role, model in models.items()
    }
    copies = {id(source.tokenizer): with_own_tokenizer(source).tokenizer for source in sources.values()}
    return {
        role: replace(source, seed=config.seed, tokenizer=copies[id(source.tokenizer)])
        for role, source in sources.items()
    }


def _source_of(model: Model, role: str) -> Source:
    return model.source_for(training=role in TRAINED_ROLES) if isinstance(model, RewardModel) else model.source


def _hash_of(lora: Any) -> str:
    """A hash of a `LoraConfig`. Settings at peft's defaults are left out, so that upgrading peft changes nothing."""
    usual = lora and type(lora)().to_dict()
    changed = {key: value for key, value in (lora.to_dict() if lora else {}).items() if value != usual[key]}
    settings = sorted((key, sorted(value) if isinstance(value, set) else value) for key, value in changed.items())
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
