"""PPO: an actor, a critic, a reference and a reward."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from coati.batch import Row
from coati.config import PPOConfig
from coati.distributed import World
from coati.errors import UserError
from coati.models import Actor, Critic, Source
from coati.recipes.console import console
from coati.recipes.defaults import embedded_stage
from coati.recipes.parts import (
    codec_of,
    open_model,
    spec_of,
    with_state_dict,
    within_context,
)
from coati.recipes.rewards import RewardPlan, check_rewards
from coati.recipes.rows import column_names, encoded_prompts, prompt_rows
from coati.recipes.run import Result, Run
from coati.rollout import NativeRollout, Sampling
from coati.spec import ModelSpec
from coati.strategies import Engine
from coati.trainer import Collector, PPOTrainer
from coati.trainer.ppo import optimizer_steps

log = logging.getLogger(__name__)


def train_ppo(config: PPOConfig) -> Result:
    """Improve a policy against a reward model or function. Under torchrun, call it on every rank."""
    world = World.join()
    with console(world):
        run = Run(config, "ppo", world)
        trainer, actor, critic = assemble(run, config)
        return run.train(trainer, {"": (actor, trainer.actor), "critic": (critic, trainer.critic)})


def assemble(run: Run, config: PPOConfig) -> tuple[PPOTrainer, ModelSpec, ModelSpec]:
    """The trainer, and the specs of its actor and its critic."""
    world, strategy = run.world, run.strategy
    with world.together():
        _check(config)
        check_rewards(config)
        rows = prompt_rows(config)
        is_default = config.pretrain is None and config.model is None
        source = open_model(config, embedded_stage("sft") if is_default else config.pretrain, config.model)
        source = with_state_dict(config, source.as_language_model(), config.model_path, "--model_path")
        codec = codec_of(source)
        max_input_len, max_new_tokens = _lengths(config, source)
        run.chosen |= {"max_input_len": max_input_len, "max_new_tokens": max_new_tokens}
        data = encoded_prompts(config, rows, codec, max_input_len, max_new_tokens)
        rewards = RewardPlan(config, source, column_names(data), world)
    reward = rewards.build(strategy)

    steps, start = optimizer_steps(config), _critic_source(source, rewards.judge)
    actor_spec, critic_spec = spec_of(Actor, source, run.tuning), spec_of(Critic, start, run.tuning)
    actor = strategy.prepare(actor_spec, run.optimizer(source, steps))
    usual = actor.config.lr * (5 if config.lr is None else 1)
    run.chosen["critic_lr"] = usual if config.critic_lr is None else config.critic_lr
    critic = strategy.prepare(critic_spec, replace(actor.config, lr=run.chosen["critic_lr"]))
    reference = (
        partial(_without_adapters, actor) if config.lora_rank else strategy.prepare(spec_of(Actor, source)).infer
    )
    sampling = Sampling(max_new_tokens, codec.stop_tokens, config.temperature, config.top_k, config.top_p)
    collector = Collector(world, codec, NativeRollout(actor), sampling, reward, reference)
    return PPOTrainer(config, actor, critic, collector, data), actor_spec, critic_spec


def _without_adapters(actor: Engine, rows: Sequence[Row], temperature: float) -> list[Tensor]:
    """Under LoRA the reference is the actor's own base weights."""
    assert isinstance(actor.module, Actor)
    with actor.module.as_reference():
        return actor.infer(rows, temperature)


def _check(config: PPOConfig) -> None:
    if config.temperature == 0:
        raise UserError("--temperature is 0, but PPO learns by sampling. Set it above 0.")


def _lengths(config: PPOConfig, source: Source) -> tuple[int, int]:
    """The most tokens in a prompt and in a reply."""
    prompt, reply = config.max_input_len, config.max_new_tokens
    given = " plus ".join(flag for flag, value in (("--max_input_len", prompt), ("--max_new_tokens", reply)) if value)
    least = (prompt or 1) + (reply or 1)
    if config.max_seq_len is None:
        within_context(least, given + (", with room for the other," if not (prompt and reply) else ""), source)
        total = source.context or least + 1024
        reply = reply or min(128, total - (prompt or total // 2))
        return prompt or min(512, total - reply), reply
    total = within_context(config.max_seq_len, "--max_seq_len", source)
    if least > total:
        raise UserError(f"--max_seq_len {total} leaves no room for a prompt and a reply within {given}. Raise it.")
    reply = reply or total - (prompt or total // 2)
    return prompt or total - reply, reply


def _critic_source(actor: Source, judge: Source | None) -> Source:
    """A critic reads the actor's tokens one by one, so a reward model can start it only if it could do the same."""
    if judge is None or judge.is_encoder or judge.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
        return actor
    reads_as_far = judge.context is None or (actor.context is not None and judge.context >= actor.context)
    return judge if reads_as_far else actor
