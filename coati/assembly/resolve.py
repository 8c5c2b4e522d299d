"""Turn a config, in which None means "choose for me", into the settings of a run."""

from dataclasses import fields, replace
from datetime import date
from typing import Any, NamedTuple

from coati.assembly import Assembly
from coati.assembly.rewards import RewardsByTask, models_in
from coati.assembly.settings import Episodes, Objective, RLSettings, Settings, SupervisedSettings, TaskSettings, widest
from coati.config import DistillConfig, RLConfig, TrainConfig
from coati.config.tasks import DEFAULT_TASK, naming_task
from coati.migration import rules_of
from coati.models import Source
from coati.models.lengths import SHORT_REPLY, row_limit, sample_lengths
from coati.rewards.build import time_limit
from coati.strategies.spec import OptimizerConfig

TINY_WIDTH = 256
# --lr auto is a trainer's rate times (AUTO_WIDTH / width) ^ AUTO_EXPONENT. For SFT with LoRA that is Tinker's rule.
AUTO_WIDTH, AUTO_EXPONENT = 6500, 0.78
CRITIC_RATE_FACTOR = 5


class Rates(NamedTuple):
    """A trainer's learning rates. The first two are those of a model that is `AUTO_WIDTH` wide."""

    full: float
    lora: float
    tiny: float  # for all the weights of a tiny model

    def rate(self, width: int, adapts: bool) -> float:
        """The rate for a model of this hidden size. A narrower model gets a higher rate."""
        if width <= TINY_WIDTH:
            return min(1e-2, self.tiny * 5) if adapts else self.tiny
        rate = self.lora if adapts else self.full
        return float(f"{rate * (AUTO_WIDTH / width) ** AUTO_EXPONENT:.2g}")


def resolve(given: TrainConfig, assembly: Assembly, rates: Rates, ranks: int, rewards: RewardsByTask) -> Settings:
    """Make every choice that depends on the config, the models and the machine. The batch flags count for `ranks`.

    Only the data can tell the number of steps and the tokens that fit in a pass, so the trainer adds those later.
    """
    strategy = assembly.strategy
    config = replace(
        given.with_defaults(),
        strategy=strategy.name,
        precision=strategy.precision,
        offload=strategy.compute.offload,
        compile=assembly.compiled,
        template_date=template_date(given, assembly.source),
    )
    learning_rates = {role: _learning_rate(given, assembly, rates, role) for role in assembly.tunings}
    optimizers = {role: _optimizer(config, lr) for role, lr in learning_rates.items()}
    flags: dict[str, Any] = {"critic_lr" if role == "critic" else "lr": lr for role, lr in learning_rates.items()}

    if not isinstance(config, RLConfig):
        limit = row_limit(config, assembly.source)
        flags["max_len"] = limit.tokens if limit.cuts else None
        return SupervisedSettings(replace(config, **flags), optimizers, limit)

    tasks = task_settings(config, assembly, rewards)
    lengths = widest(task.lengths for task in tasks.values())
    if DEFAULT_TASK in tasks:  # otherwise each task has limits of its own
        flags["max_input_len"] = lengths.prompt.tokens if lengths.prompt.cuts else None
        flags |= {"max_new_tokens": lengths.reply, "reward_timeout": time_limit(config)}
    if isinstance(config, DistillConfig):
        flags["distill_loss"] = config.distill_loss or rules_of(config).distill_loss
    if config.loss_weighting == "constant" and config.loss_divisor is None:
        # Divided by thousands, the gradient of short replies would sink below Adam's epsilon.
        has_limit = all(task.config.max_new_tokens or task.config.max_seq_len for task in tasks.values())
        flags["loss_divisor"] = lengths.reply if has_limit else min(lengths.reply, SHORT_REPLY)
    config = replace(config, **flags)
    max_kl_grows = vars(given)["max_kl"] is None
    return RLSettings(config, optimizers, tasks, lengths, episodes_of(config, ranks), _objective(config), max_kl_grows)


def task_settings(
    config: RLConfig, assembly: Assembly, rewards: RewardsByTask, rival: Source | None = None
) -> dict[str, TaskSettings]:
    """Each task with its limits. They suit the models that read its samples, and a `rival` that gets the same task."""
    tasks, weights = {}, config.task_weights()
    for name, task_config in config.task_configs().items():
        others = [model for model in models_in(rewards).values() if all(model is not item for item in rewards[name])]
        sources = {role: source for role, source in assembly.sources.items() if assembly.models[role] not in others}
        with naming_task(name):
            lengths = sample_lengths(task_config, sources | ({"rival": rival} if rival else {}))
        tasks[name] = TaskSettings(task_config, lengths, weights[name])
    return tasks


def template_date(config: TrainConfig, source: Source, today: str | None = None) -> str | None:
    """The date for a chat template that prints one. It is fixed, so that a resumed run gets the same tokens."""
    if config.template_date is None and "strftime_now" in str(source.tokenizer.chat_template):
        return today or date.today().isoformat()
    return config.template_date


def episodes_of(config: RLConfig, ranks: int) -> Episodes:
    """The batch flags, which count for each rank, as sizes over all ranks."""
    mixes_ptx = config.pretrain_dataset is not None and config.ptx_coef > 0
    return Episodes(
        samples=config.num_collect_steps * config.experience_batch_size * ranks,
        group_size=getattr(config, "group_size", 1),
        minibatch_size=config.train_batch_size * ranks,
        passes=config.num_update_steps,
        ptx_size=config.ptx_batch_size * ranks if mixes_ptx else 0,
    )


def _objective(config: RLConfig) -> Objective:
    flags = {setting.name: getattr(config, setting.name) for setting in fields(Objective)}
    flags["loss_divisor"] = config.loss_divisor or 1  # it is not used unless it has been chosen
    return Objective(**flags)


def _learning_rate(config: Any, assembly: Assembly, rates: Rates, role: str) -> float:
    if role == "critic" and config.critic_lr is not None:
        return config.critic_lr
    if config.lr not in (None, "auto"):
        return config.lr
    source = assembly.sources[role]
    rate = rates.rate(source.config.get_text_config().hidden_size, assembly.tunings[role].adapts(source))
    if getattr(config, "overlap", False):  # the policy takes twice as many steps before it sees what they did
        rate /= 2
    return CRITIC_RATE_FACTOR * rate if role == "critic" else rate


def _optimizer(config: TrainConfig, lr: float) -> OptimizerConfig:
    return OptimizerConfig(
        lr,
        total_steps=0,  # `Assembly.prepare` sets it
        schedule=config.lr_scheduler,
        warmup_steps=config.warmup_steps,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        eps=config.adam_eps,
    )
