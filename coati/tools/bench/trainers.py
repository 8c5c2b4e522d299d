"""The trainer of each command, set up for a task."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from coati.config import DPOConfig, GRPOConfig, PPOConfig, RLConfig, SFTConfig
from coati.config.bench import BenchConfig
from coati.config.common import EngineConfig
from coati.config.lengths import Lengths
from coati.config.placement import PlacementOptions
from coati.data import Codec, Conversation, EncodedPrompt, Prompt, Turn
from coati.data.splits import PromptData
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.errors import UserError
from coati.models import Actor, RewardModel
from coati.recipes.builders import start_strategy
from coati.rollout import Sampling
from coati.runs.launch import RemoteWorkers
from coati.tools.bench.agent import look_up, solve
from coati.tools.bench.task import Task, arbitrary_reward
from coati.tools.bench.workload import Workload
from coati.trainer import DPOTrainer, GRPOTrainer, PPOTrainer, RLTrainer, SFTTrainer, Trainer

LOW_RATE = 1e-6  # the model stays as it is, and so do the lengths that it writes


def rl_config(config: BenchConfig, workload: Workload) -> PPOConfig | GRPOConfig:
    """One pass over the samples. GRPO has no KL term."""
    settings: dict[str, Any] = _settings(config, EngineConfig, PlacementOptions) | {
        "experience_batch_size": workload.experience_batch_size,
        "train_batch_size": config.train_batch_size or workload.experience_batch_size,
        "max_input_len": workload.max_input_len,
        "max_new_tokens": workload.max_new_tokens,
        "num_update_steps": 1,
        "num_episodes": workload.iterations + 2,  # so that with --overlap, the last one that is timed generates too
    }
    if workload.command == "grpo":
        return GRPOConfig(**settings, group_size=workload.group_size, kl_coef=0, lr=LOW_RATE)
    return PPOConfig(**settings, lr=3e-6, critic_lr=1.5e-5)  # fixed, or a new default would change the timed replies


def build_trainer(config: BenchConfig, task: Task, folder: str, workers: RemoteWorkers) -> Trainer:
    """It does not compile, since that is timed with the warm-up."""
    workload, source = task.workload, task.source
    settings: dict[str, Any] = {"pretrain": None, "compile": False, "save_path": folder}
    actor = Actor(source).standing_for(pretrain=source.label, model_path=None)
    if workload.is_supervised:
        kind, config_class = (DPOTrainer, DPOConfig) if workload.command == "dpo" else (SFTTrainer, SFTConfig)
        supervised = config_class(**_settings(config, EngineConfig) | settings | supervised_settings(task))
        return kind(start_strategy(supervised, World.join()), actor, supervised)

    if workload.turns > 1:
        settings |= {"max_input_len": task.max_len - workload.max_new_tokens, "max_seq_len": task.max_len}
        settings |= {"prompt_dataset": task.rows, "max_turns": workload.turns}
        if config.slow_tools and not config.endpoint:
            raise UserError("--slow_tools needs --endpoint.")
        agent = partial(solve, turns=workload.turns, is_slow=config.slow_tools)
        settings |= {"agent": agent} if config.endpoint else {"tools": look_up}
    elif workload.has_images:
        settings |= {"max_input_len": None, "prompt_dataset": task.rows, "prompt_order": "file"}
    rl = replace(rl_config(config, workload), **settings)
    strategy = start_strategy(rl, World.join())
    trainer: RLTrainer
    if workload.turns > 1 or workload.has_images:
        trainer = GRPOTrainer(strategy, actor, arbitrary_reward, rl)
    elif isinstance(rl, GRPOConfig):
        trainer = _TimedGRPO(strategy, actor, arbitrary_reward, rl).on(task)
    else:
        reward = RewardModel(source.as_classifier(new_head=True))
        trainer = _TimedPPO(strategy, actor, reward=reward, config=rl).on(task)
    trainer.workers = workers
    return trainer


def supervised_settings(task: Task) -> dict[str, Any]:
    """One epoch. With a row to evaluate on, none is held apart."""
    sizes = {"batch_size": task.workload.experience_batch_size, "max_len": task.max_len}
    return {"dataset": task.rows, "eval_dataset": task.rows[:1], "lr": LOW_RATE, **sizes}


def _settings(config: BenchConfig, *groups: Any) -> dict[str, Any]:
    return {setting.name: getattr(config, setting.name) for group in groups for setting in fields(group)}


class _Timed(RLTrainer):
    """Its prompts are tokens already, and only the task's stop tokens end a reply."""

    def on(self, task: Task) -> RLTrainer:
        self.timed_task = task
        return self

    def read_prompts(self, config: RLConfig, codec: Codec, lengths: Lengths) -> Pending[PromptData]:
        def encoded(tokens: list[int]) -> EncodedPrompt:
            text = codec.tokenizer.decode(tokens)
            said = Conversation((Turn("user", text),), "plain")
            return EncodedPrompt(Prompt(said, text, {}), said, tokens)

        return lambda: PromptData([encoded(item.prompt) for item in self.timed_task.items])

    def load_data(self) -> Sequence[Sequence[Any]]:
        data = super().load_data()
        self.setup.sampling = Sampling(self.config.max_new_tokens, self.timed_task.stop_tokens)
        return data


class _TimedPPO(_Timed, PPOTrainer):
    pass


class _TimedGRPO(_Timed, GRPOTrainer):
    pass
