"""Flags -> what PPO, GRPO and a hand-written loop all need: an actor, its reference, prompts and a reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from coati.batch import Row
from coati.config import RLConfig, TrainConfig
from coati.data import Codec
from coati.data.splits import column_names, encoded_prompts, prompt_rows
from coati.errors import UserError
from coati.models import ActorNetwork, Source
from coati.recipes.builders import codec_of, open_model, reply_lengths, spec_of, with_state_dict
from coati.recipes.defaults import embedded_stage
from coati.recipes.rewards import RewardPlan, check_rewards, names_a_reward
from coati.recipes.run import Run
from coati.rewards import Reward
from coati.rollout import Sampling
from coati.rollout.placement import check_rollout, start_rollout
from coati.runs.launch import init_worker
from coati.strategies import Engine, TrainingEngine
from coati.strategies.spec import ModelSpec
from coati.trainer import Collector, PromptData
from coati.trainer.experience import TokenScorer
from coati.trainer.on_policy import optimizer_steps


@dataclass(frozen=True)
class Task:
    """What a policy starts from, and what it is to learn."""

    source: Source
    codec: Codec
    data: PromptData
    sampling: Sampling
    reward: Reward | None
    judge: Source | None  # the reward model, if there is one


def open_policy(config: TrainConfig) -> Source:
    is_default = config.pretrain is None and config.model is None
    source = open_model(config, embedded_stage("sft") if is_default else config.pretrain, config.model)
    return with_state_dict(config, source.as_language_model(), config.model_path, "--model_path")


def open_task(run: Run, config: RLConfig, own_loop: bool = False) -> Task:
    """A hand-written loop needs neither prompts nor a reward, and gets no embedded ones."""
    has_reward = not own_loop or names_a_reward(config)
    with run.world.sync_errors():
        if config.temperature == 0:
            raise UserError(f"--temperature is 0, but {run.command.upper()} learns by sampling. Set it above 0.")
        check_rollout(config, run.world, run.elsewhere)
        if has_reward:
            check_rewards(config)
        elif config.eval_dataset is not None:
            raise UserError("eval_dataset needs a reward in the config. Give reward_fn or rm_path, or leave it out.")
        rows, source = prompt_rows(config, embedded=not own_loop), open_policy(config)
        codec, (max_input_len, max_new_tokens) = codec_of(source, config), reply_lengths(config, source)
        run.chosen |= {"max_input_len": max_input_len, "max_new_tokens": max_new_tokens}
        data = encoded_prompts(config, rows, codec, max_input_len, max_new_tokens)
        plan = RewardPlan(config, source, column_names(data), run.world) if has_reward else None
    sampling = Sampling.of(config, codec, max_new_tokens)
    reward, judge = (plan.build(run.strategy_for("reward")), plan.judge) if plan else (None, None)
    return Task(source, codec, data, sampling, reward, judge)


def start_actor(run: Run, config: RLConfig, task: Task) -> tuple[ModelSpec, TrainingEngine, Collector]:
    spec = spec_of(ActorNetwork, task.source, run.tuning)
    actor = run.strategy.prepare(spec, run.optimizer(task.source, optimizer_steps(config)))
    reference: TokenScorer
    if "reference" in run.elsewhere:
        reference = run.strategy_for("reference").prepare(spec_of(ActorNetwork, task.source)).start_infer
    elif run.tuning.base_is_reference(task.source):
        reference = partial(actor.submit, _without_adapters)
    else:
        reference = partial(run.strategy.prepare(spec_of(ActorNetwork, task.source)).submit, Engine.infer)
    context = run.chosen["max_input_len"] + task.sampling.max_new_tokens
    rollout = start_rollout(config, run.strategy, spec, actor, context, run.elsewhere, run.resources, init_worker)
    collector = Collector(run.world, task.codec, rollout, task.sampling, task.reward, reference, actor.start_infer)
    return spec, actor, collector


def _without_adapters(actor: Engine, rows: Sequence[Row], temperature: float) -> list[Tensor]:
    """Under LoRA the reference is the actor's own base weights."""
    assert isinstance(actor.module, ActorNetwork)
    with actor.module.as_reference():
        return actor.infer(rows, temperature)
