"""A run's models, from their sources to engines, with the settings that depend on them and on the machine."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from coati.config import PPOConfig, RLConfig, SupervisedConfig, TrainConfig
from coati.config.lengths import Lengths
from coati.data import Codec
from coati.models import Model, Network, RewardModel, Source
from coati.models.lengths import SHORT_REPLY, is_built_in_task, row_limit, sample_lengths
from coati.planner.jobs import TRAINED_ROLES, budget_that_fits, check_quantized, tunings_of
from coati.runs.launch import RemoteWorkers
from coati.runs.run import Export
from coati.strategies import Engine, Strategy, StrategyOptions
from coati.strategies.registry import reconfigured
from coati.strategies.remote import RemoteStrategy
from coati.strategies.spec import OptimizerConfig
from coati.trainer.builders import spec_of, with_own_tokenizer

log = logging.getLogger(__name__)

TINY_WIDTH = 256
# --lr auto is a trainer's rate times (AUTO_WIDTH / width) ^ AUTO_EXPONENT. For SFT with LoRA that is Tinker's rule.
AUTO_WIDTH, AUTO_EXPONENT = 6500, 0.78
WORTH_COMPILING_SECONDS = 900  # compiling takes a minute or two, and saves about a quarter of a GPU's time


class Rates(NamedTuple):
    """A trainer's learning rates. The first two are those of a model that is `AUTO_WIDTH` wide."""

    full: float
    lora: float
    tiny: float  # for all the weights of a tiny model

    def rate(self, width: int, adapts: bool) -> float:
        """For a model of this hidden size. A narrower model gets a higher rate."""
        if width <= TINY_WIDTH:
            return min(1e-2, self.tiny * 5) if adapts else self.tiny
        rate = self.lora if adapts else self.full
        return float(f"{rate * (AUTO_WIDTH / width) ** AUTO_EXPONENT:.2g}")


class Assembly:
    """Models go by their roles: `model`, or `actor`, `critic`, `reward 1` and so on."""

    def __init__(
        self, strategy: Strategy, models: Mapping[str, Model], config: TrainConfig, as_first_released: bool
    ) -> None:
        """It holds no collective, and loads no weights."""
        options: dict[str, Any] = {setting.name: getattr(config, setting.name) for setting in fields(StrategyOptions)}
        self.strategy = reconfigured(strategy, StrategyOptions(**options))
        self.strategy.check_compiling(config.compile)
        self.models, self.config, self.world = models, config, strategy.world
        self.main_role = next(iter(models))
        if not is_built_in_task(config, models[self.main_role].source):
            self.world.require_enough_gpus()
        elif self.world.lacks_gpus:
            log.warning("There are fewer GPUs than processes, so the built-in task runs on the CPU.")
        self.sources = _own_sources(models, config.seed)
        if as_first_released:
            self.sources = {role: source.as_first_released() for role, source in self.sources.items()}
        self.tunings = tunings_of(config, models)
        check_quantized(config, models)
        self.workers: RemoteWorkers = {}  # those of each model that lives elsewhere
        self.exports: dict[str, Export] = {}  # by sub-folder
        self.compiled: bool | None = config.compile if config.compile or self.world.device.type == "cuda" else False
        self._remote: list[RemoteStrategy] = []

    @property
    def source(self) -> Source:
        """Of the model that the run is for."""
        return self.sources[self.main_role]

    @cached_property
    def lengths(self) -> Lengths:
        """The limits of a run that samples."""
        assert isinstance(self.config, RLConfig)
        return sample_lengths(self.config, self.sources)

    def adapts(self, role: str) -> bool:
        return self.tunings[role].adapts(self.sources[role])

    def choose_settings(self, rates: Rates) -> TrainConfig:
        """The config with a value for all that it left open, but the token budget and limits that would cut."""
        config, strategy = self.config, self.strategy
        chosen: dict[str, Any] = {"strategy": strategy.name, "precision": strategy.precision}
        chosen |= {"offload": strategy.compute.offload, "compile": self.compiled}
        is_open = config.lr in (None, "auto")
        chosen["lr"] = self._rate(rates, self.main_role) if is_open else config.lr
        if config.template_date is None and "strftime_now" in str(self.source.tokenizer.chat_template):
            chosen["template_date"] = date.today().isoformat()  # or a resume on another day would get other tokens
        if isinstance(config, SupervisedConfig) and (limit := row_limit(config, self.source)).cuts:
            chosen["max_len"] = limit.tokens
        if isinstance(config, RLConfig):
            chosen |= self._chosen_lengths(config)
        if isinstance(config, PPOConfig) and config.critic_lr is None:
            chosen["critic_lr"] = 5 * self._rate(rates, "critic") if is_open else config.lr
        return replace(config, **chosen)

    def fit_in_memory(self, config: TrainConfig, longest: int) -> TrainConfig:
        """Choose the token budget, or refuse a run that cannot fit. `longest` is that of the data's rows or prompts."""
        world, strategy = self.world, self.strategy
        asked = {name: getattr(self.config, name) for name in ("max_new_tokens",) if hasattr(config, name)}
        with world.sync_errors():
            budget = budget_that_fits(self.models, replace(config, **asked), world, longest) if world.is_main else None
        budget = world.from_main(budget)
        if budget and budget < strategy.compute.micro_batch_tokens:
            log.info("Passes have at most %d tokens, so that the run fits. --micro_batch_tokens overrides.", budget)
            strategy.limit_passes(budget)
        return replace(config, micro_batch_tokens=strategy.compute.micro_batch_tokens)

    def use_template(self, codec: Codec) -> None:
        """The export must stop at the chat template's end tokens too, and say how its replies are read."""
        self.sources[self.main_role] = replace(self.source, turn_ends=codec.stop_tokens)
        if not self.source.classifies:
            codec.reader.save_response_template()

    def prepare(self, role: str, network: Callable[..., Network], lr: float, steps: int, export_to: str = "") -> Any:
        """Load a model to train, and give its engine."""
        config, model = self.config, self.models[role]
        if model.trained_in is not None:
            log.warning(
                "The %s starts again from %s. What it learnt is in %s.", role, model.source.label, model.trained_in
            )
        spec = spec_of(network, self.sources[role], self.tunings[role])
        schedule = config.lr_scheduler, config.warmup_steps, config.weight_decay, config.max_grad_norm, config.adam_eps
        engine: Any = self.strategy_for(role).prepare(spec, OptimizerConfig(lr, steps, *schedule))
        self.exports[export_to] = Export(spec, engine)
        self.attach(role, engine)
        return engine

    def attach(self, role: str, engine: object) -> None:
        """Let callbacks reach the live module."""
        module = engine.module if isinstance(engine, Engine) else None
        self.models[role].network = module if isinstance(module, Network) else None

    def strategy_for(self, group: str) -> Strategy | RemoteStrategy:
        """`group` is a model's name in --placement."""
        if group not in self.workers:
            return self.strategy
        options = replace(self.strategy.options, precision=self.strategy.precision)
        name, timeout = self.config.strategy, self.config.distributed_timeout
        self._remote.append(RemoteStrategy(self.world, self.workers[group], name, options, group, timeout))
        return self._remote[-1]

    def compile(self) -> bool:
        self.compiled = self.strategy.compile() + sum(strategy.compile() for strategy in self._remote) > 0
        return self.compiled

    def compile_if_it_pays(self, seconds: float, step: int, total_steps: int) -> bool:
        """Whether that has been decided just now. The second step decides: the first is slow for reasons of its own."""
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

    def _chosen_lengths(self, config: RLConfig) -> dict[str, Any]:
        prompt, reply = self.lengths.prompt, self.lengths.reply
        chosen = {"max_input_len": prompt.tokens if prompt.cuts else None, "max_new_tokens": reply}
        if config.loss_weighting == "constant" and config.loss_divisor is None:
            # Divided by thousands, the gradient of short replies would sink below Adam's epsilon.
            chosen["loss_divisor"] = reply if config.max_new_tokens or config.max_seq_len else min(reply, SHORT_REPLY)
        return chosen

    def _rate(self, rates: Rates, role: str) -> float:
        width = self.sources[role].config.get_text_config().hidden_size
        is_stale = isinstance(self.config, RLConfig) and self.config.overlap
        # With stale replies, the policy takes twice as many steps before it sees what they did.
        return rates.rate(width, self.adapts(role)) / (2 if is_stale else 1)


def _own_sources(models: Mapping[str, Model], seed: int) -> dict[str, Source]:
    """The run's own copies, so that its template does not stay on the user's models. Shared tokenizers stay shared."""
    sources = {role: _source_of(model, role) for role, model in models.items()}
    copies = {id(source.tokenizer): with_own_tokenizer(source).tokenizer for source in sources.values()}
    return {role: replace(own, seed=seed, tokenizer=copies[id(own.tokenizer)]) for role, own in sources.items()}


def _source_of(model: Model, role: str) -> Source:
    return model.source_for(training=role in TRAINED_ROLES) if isinstance(model, RewardModel) else model.source


def _hash_of(lora: Any) -> str:
    """Of the settings that differ from peft's defaults, so that an upgrade of peft changes nothing."""
    usual = lora and type(lora)().to_dict()
    changed = {key: value for key, value in (lora.to_dict() if lora else {}).items() if value != usual[key]}
    settings = sorted((key, sorted(value) if isinstance(value, set) else value) for key, value in changed.items())
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
