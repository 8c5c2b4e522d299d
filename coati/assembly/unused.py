"""Warn of settings that have no effect beside the others."""

import logging
from collections.abc import Iterator
from dataclasses import fields

from coati.assembly import Assembly
from coati.config import DPOConfig, GRPOConfig, RLConfig, TrainConfig
from coati.config.options import each
from coati.rewards import Judge

log = logging.getLogger(__name__)

Rule = tuple[bool, tuple[str, ...], str]  # if this holds, these settings do nothing, for this reason


def warn_of_unused_settings(config: TrainConfig, assembly: Assembly, has_held_out_rows: bool) -> None:
    """`config` is as the user gave it."""
    given = {setting.name for setting in fields(config) if _is_given(getattr(config, setting.name), setting.default)}
    config = config.with_defaults()
    for holds, names, reason in _rules(config, assembly, has_held_out_rows):
        for name in given.intersection(names) if holds else ():
            log.warning("--%s has no effect %s.", name, reason)
    if isinstance(config, GRPOConfig) and config.top_k == 1:
        log.warning("With --top_k 1 a prompt's replies are all the same, so GRPO learns nothing. Raise it, or use 0.")


def _rules(config: TrainConfig, assembly: Assembly, has_held_out_rows: bool) -> Iterator[Rule]:
    adds_adapter = config.lora_rank or any(model.lora for model in assembly.models.values())
    yield not has_held_out_rows, ("eval_every",), "without held-out rows. Give --eval_dataset"
    yield not adds_adapter, ("lora_alpha", "lora_targets"), "without --lora_rank"
    reads_images = any(source.reads_images for source in assembly.sources.values())
    yield not reads_images, ("max_image_pixels",), "without a multimodal model"
    reads_state_dict = any(source.state_dict for source in assembly.sources.values())
    yield not reads_state_dict, ("loralib_alpha",), "without a state-dict file"
    yield isinstance(config, DPOConfig) and config.loss_fn != "simpo", ("simpo_gamma",), "without --loss_fn simpo"
    if not isinstance(config, RLConfig):
        yield True, ("frozen_models", "generation"), "in a run that neither generates nor holds a frozen model"
        return
    yield not config.kl_coef, ("kl_target", "max_kl"), "with --kl_coef 0"
    yield not (config.kl_coef and config.kl_target), ("kl_horizon",), "without --kl_target and a --kl_coef above 0"
    yield config.pretrain_dataset is None, ("ptx_coef", "ptx_batch_size"), "without --pretrain_dataset"
    if config.pretrain_dataset is not None and not config.ptx_coef:
        log.warning("--pretrain_dataset has no effect with --ptx_coef 0.")
    tasks = config.task_configs().values()
    has_turns = any(task.is_multi_turn for task in tasks)
    yield not has_turns, ("max_turns",), "without --tools, an environment or an agent"
    has_tools = any(task.is_multi_turn and not task.has_agent for task in tasks)
    yield not has_tools, ("tool_timeout",), "without --tools or an environment"
    has_agent = any(task.has_agent for task in tasks)
    yield not has_agent, ("agent_timeout", "agent_patience"), "without --agent or --agent_command"
    has_judge = any(task.judge_url or any(isinstance(item, Judge) for item in each(task.reward_fn)) for task in tasks)
    yield not has_judge, ("judge_concurrency", "judge_temperature"), "without a judge"
    yield not (has_judge or any(task.reward_url for task in tasks)), ("reward_retries",), "without --reward_url"
    has_reward_model = any(role.startswith("reward") for role in assembly.models)
    yield not has_reward_model, ("rm_label", "rm_max_len"), "without a reward model"
    has_other_reward = any(task.reward_fn or task.reward_url or task.is_self_contained for task in tasks)
    has_reward = has_reward_model or has_judge or has_other_reward
    shaping = "normalize_rewards", "reward_scale", "reward_clip", "missing_eos_penalty", "soft_length_penalty"
    yield "teacher" in assembly.models and not has_reward, shaping, "in distillation without a reward"
    is_exact = config.rollout == "native" and not (config.overlap or config.rollout_gpus or config.placement)
    yield is_exact, ("importance_cap", "importance_correction"), "while the actor itself generates"
    yield config.loss_weighting != "constant", ("loss_divisor",), "without --loss_weighting constant"
    yield config.policy_loss != "cispo", ("ratio_cap",), "without --policy_loss cispo"
    yield config.policy_loss == "cispo", ("clip_range",), "under CISPO's loss"
    yield config.policy_loss == "cispo", ("clip_range_high",), "under CISPO's loss. Use --ratio_cap"
    yield not getattr(config, "dynamic_sampling", False), ("max_resamples",), "without --dynamic_sampling"


def _is_given(value: object, default: object) -> bool:
    return value is not None if default is None else value != default
