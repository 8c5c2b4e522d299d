"""What coati calls the settings of TRL, for the error that a user gets who gives one of those."""

import difflib
from collections.abc import Collection

from coati.errors import UserError

# TRL's names, and coati's. Of several, the first that a config has is the one.
_SETTINGS = {
    "model model_name_or_path sft_model_path": "pretrain",
    "reward_model_path reward_model_name_or_path reward_model": "rm_path",
    "teacher_model teacher_model_name_or_path": "teacher",
    "reward_funcs": "reward_fn",
    "train_dataset dataset_name dataset": "dataset prompt_dataset",
    "dataset_config": "subset",
    "dataset_train_split": "split",
    "dataset_text_field": "columns",
    "output_dir": "save_path output",
    "overwrite_output_dir": "overwrite",
    "peft_config use_peft lora_r": "lora_rank",
    "lora_target_modules": "lora_targets",
    "load_in_4bit load_in_8bit quantization_config": "quantize",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_scheduler",
    "warmup_ratio": "warmup_steps",
    "adam_epsilon": "adam_eps",
    "num_train_epochs": "max_epochs",
    "max_steps total_episodes": "num_episodes",
    "per_device_train_batch_size": "train_batch_size batch_size",
    "gradient_accumulation_steps": "accumulation_steps train_batch_size",
    "generation_batch_size steps_per_generation": "experience_batch_size",
    "packing padding_free local_rollout_forward_batch_size": "micro_batch_tokens",
    "save_steps save_strategy": "save_every",
    "save_total_limit": "keep_checkpoints",
    "resume_from_checkpoint": "resume",
    "eval_steps eval_strategy": "eval_every",
    "eval_on_start": "eval_start",
    "logging_steps": "log_interval",
    "report_to": "log_with",
    "gradient_checkpointing": "grad_checkpoint",
    "bf16 fp16 dtype torch_dtype": "precision",
    "torch_compile": "compile",
    "deepspeed fsdp": "strategy",
    "ddp_timeout": "distributed_timeout",
    "max_length max_seq_length": "max_len max_seq_len",
    "max_prompt_length": "max_input_len",
    "max_completion_length response_length": "max_new_tokens",
    "num_generations": "group_size samples",
    "num_iterations num_ppo_epochs": "num_update_steps",
    "num_mini_batches": "train_batch_size",
    "loss_type": "loss_fn algorithm",
    "beta": "kl_coef",
    "epsilon cliprange": "clip_range",
    "epsilon_high": "clip_range_high",
    "cliprange_value": "value_clip_range",
    "lam": "gae_lambda",
    "scale_rewards": "advantage_scale",
    "whiten_rewards": "normalize_rewards",
    "importance_sampling_level": "ratio",
    "multi_objective_aggregation": "normalize_each_reward",
    "max_tool_calling_iterations": "max_turns",
    "ds3_gather_for_generation": "generation",
    "use_vllm vllm_mode": "rollout",
    "vllm_gpu_memory_utilization": "rollout_memory",
    "vllm_tensor_parallel_size": "tensor_parallel",
    "vllm_importance_sampling_mode": "importance_correction",
    "vllm_importance_sampling_clip_max": "importance_cap",
}
COATI_NAMES = {theirs: ours.split() for names, ours in _SETTINGS.items() for theirs in names.split()}

# Where the value does not carry over as it is.
_NOTES = {
    "max_steps": "counts rounds of sampling and updating, not optimizer steps",
    "total_episodes": "counts rounds of sampling and updating, not samples",
    "warmup_ratio": "counts steps",
    "num_mini_batches": "counts the samples in one",
}
_ALWAYS_SO = ("completion_only_loss", "assistant_only_loss", "precompute_ref_log_probs", "disable_dropout")


class UnknownArgument(UserError, TypeError):
    """A call names an argument that does not exist. Python would raise a TypeError for it."""


def coati_name(name: str, settings: Collection[str]) -> str | None:
    """The one of `settings` that does what `name` does in TRL."""
    return next((ours for ours in COATI_NAMES.get(name, ()) if ours in settings), None)


def hint(name: str, settings: Collection[str]) -> str | None:
    """A sentence on what to give in place of `name`, which is not among `settings`."""
    name = name.lstrip("-").replace("-", "_")
    if ours := coati_name(name, settings):
        return f"In coati, that is --{ours}" + (f", which {_NOTES[name]}." if name in _NOTES else ".")
    if name in _ALWAYS_SO:
        return "Leave it out: coati always does that."
    close = difflib.get_close_matches(name, list(settings), n=1, cutoff=0.7)
    return f"Did you mean --{close[0]}?" if close else None
