"""PPO and GRPO."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from coati.config import GRPOConfig, PPOConfig
from coati.errors import UserError
from coati.models import CriticNetwork, Source
from coati.recipes.builders import reads_as_far, spec_of
from coati.recipes.policy import Task, open_task, start_actor
from coati.recipes.run import Run, running
from coati.recipes.session import Exports, Result
from coati.runs.launch import RemoteWorkers, placed
from coati.trainer import Callback, GRPOTrainer, PPOTrainer


def train_ppo(config: PPOConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Improve a policy against a reward model or function. Under torchrun, call it on every rank."""
    return placed(config, partial(_ppo, config, callbacks))


def train_grpo(config: GRPOConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Improve a policy by comparing its replies to each prompt. Under torchrun, call it on every rank."""
    return placed(config, partial(_grpo, config, callbacks))


def _ppo(config: PPOConfig, callbacks: Sequence[Callback], elsewhere: RemoteWorkers) -> Result:
    with running(config, "ppo", callbacks, elsewhere) as run:
        return run.train(*assemble(run, config, open_task(run, config)))


def _grpo(config: GRPOConfig, callbacks: Sequence[Callback], elsewhere: RemoteWorkers) -> Result:
    with running(config, "grpo", callbacks, elsewhere) as run:
        with run.world.sync_errors():
            if (samples := config.num_collect_steps * config.experience_batch_size * run.ranks) % config.group_size:
                problem = f"--group_size {config.group_size} does not divide an episode's {samples} samples"
                raise UserError(f"{problem}. Change it, or --experience_batch_size.")
        task = open_task(run, config)
        spec, actor, collector = start_actor(run, config, task)
        return run.train(GRPOTrainer(config, actor, collector, task.data, run.ranks), {"": (spec, actor)})


def assemble(run: Run, config: PPOConfig, task: Task) -> tuple[PPOTrainer, Exports]:
    actor_spec, actor, collector = start_actor(run, config, task)
    critic_spec = spec_of(CriticNetwork, _critic_source(task.source, task.judge), run.tuning)
    rate = run.choose("critic_lr", actor.config.lr * (5 if config.lr is None else 1))
    critic = run.strategy_for("critic").prepare(critic_spec, replace(actor.config, lr=rate))
    trainer = PPOTrainer(config, actor, critic, collector, task.data, run.ranks)
    return trainer, {"": (actor_spec, actor), "critic": (critic_spec, critic)}


def _critic_source(actor: Source, judge: Source | None) -> Source:
    """A critic reads the actor's tokens one by one, so a reward model can start it only if it could do the same."""
    if judge is None or judge.is_encoder or judge.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
        return actor
    return judge if reads_as_far(judge, actor) else actor
