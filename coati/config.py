"""Every setting. A field here is also the flag of the same name, and `None` means "choose for me"."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coati.options import Options, option, required

Location = str | Path
Dataset = str | Path | Iterable[Mapping[str, Any]]
RewardFunction = Callable[..., Sequence[float]]

SCHEDULES = ("constant", "linear", "cosine")
_FAMILY = "gpt2, bloom, opt, llama, roberta or deberta"
_STRATEGIES = (
    "naive, ddp, fsdp, colossalai_zero2, colossalai_zero2_cpu, colossalai_gemini, "
    "deepspeed_zero1, deepspeed_zero2, deepspeed_zero3 or accelerate"
)
_STATE_DICT = "a ColossalChat state-dict file to load over --pretrain"
_DATA = "a JSON, JSON Lines, CSV or text file, or a `datasets` name or folder"
_REWARD_MODEL = "a `coati reward` folder, any sequence classifier, or a ColossalChat state-dict file"
_LABEL = "the label to reward, where the classifier has several (default: the positive one)"


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(Options):
    precision: str = option("auto", "auto is bf16 where the processor has it", choices=("auto", "fp32", "bf16", "fp16"))
    micro_batch_tokens: int | None = option(
        None, "most tokens in one forward pass; lower it to save memory (default: 8192 on a GPU, else 2048)", least=1
    )
    trust_remote_code: bool = option(False, "let a model folder run its own Python code")
    plugin: Location | None = option(None, "a Python file to import first, which registers strategies or families")
    loralib_alpha: float = option(1.0, "the lora_alpha of unmerged loralib weights in a state-dict file", above=0)


@dataclass(frozen=True, kw_only=True)
class RunConfig(ComputeConfig):
    pretrain: Location | None = option(None, "the model to start from: a hub name, a model folder or an adapter folder")
    strategy: str | None = option(None, f"{_STRATEGIES} (default: naive, or ddp for several processes)")
    offload: bool = option(False, "keep the optimizer's state in host memory, and step it there")
    frozen_models: str = option(
        "replicate", "where the reference and the reward model live", choices=("replicate", "shard", "offload")
    )
    generation: str = option(
        "auto", "a sharded actor decodes with a whole copy or through its shards", choices=("auto", "copy", "sharded")
    )
    lora_rank: int = option(0, "train LoRA adapters of this rank; 0 trains all weights", least=0)
    grad_checkpoint: bool = option(False, "recompute activations in the backward pass, to save memory")
    seed: int = option(0, "decides data order, new weights and sampling")
    save_path: Location | None = option(None, "the folder for the run (default: runs/<command>-<time>)")
    overwrite: bool = option(False, "replace an earlier run in --save_path instead of moving it aside")
    log_with: str | None = option(None, "also log to wandb, tensorboard or wandb,tensorboard")
    use_wandb: bool = option(False, "the same as --log_with wandb")


@dataclass(frozen=True, kw_only=True)
class DemoConfig(RunConfig):
    """All three stages on the embedded data, with replies before and after PPO."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig):
    model: str | None = option(None, f"{_FAMILY}; inferred from --pretrain, and alone it builds a tiny random model")
    template: str = option("auto", "none forces plain text, without a chat template", choices=("auto", "none"))
    model_path: Location | None = option(None, _STATE_DICT)
    lora_alpha: float | None = option(None, "LoRA's scale is this over the rank (default: twice the rank)", above=0)
    lr: float | None = option(None, "peak learning rate (default: by stage, higher for LoRA and tiny models)", least=0)
    lr_scheduler: str = option("cosine", "how the rate decays after the warm-up", choices=SCHEDULES)
    warmup_steps: int = option(0, "optimizer steps over which the rate rises", least=0)
    weight_decay: float = option(0.0, "AdamW's decay, on matrices only", least=0)
    adam_eps: float = option(1e-6, "AdamW's epsilon; its betas are 0.9 and 0.999", above=0)
    max_grad_norm: float = option(1.0, "clip gradients to this norm; 0 turns clipping off", least=0)
    subset: str | None = option(None, "the configuration or sub-folder of a `datasets` data set")
    max_datasets_size: int | None = option(None, "use only this many training rows, from the start", least=1)
    eval_dataset: Dataset | None = option(None, "held-out rows, evaluated at the end")
    eval_every: int | None = option(None, "also evaluate every so many steps (PPO: episodes)", least=1)
    log_interval: int = option(1, "steps between reports to the bar, wandb and TensorBoard", least=1)


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(TrainConfig):
    dataset: Dataset | None = option(None, f"{_DATA} (default: the embedded data)")
    max_epochs: int | None = option(None, "passes over the data (default: 1, or what --max_steps needs)", least=1)
    max_steps: int | None = option(None, "stop after this many optimizer steps", least=1)
    batch_size: int = option(16, "rows (or pairs) for each rank", least=1)
    accumulation_steps: int = option(1, "batches in one optimizer step", least=1)
    max_len: int | None = option(None, "most tokens in a row (default: the context, up to 1024)", least=2)


@dataclass(frozen=True, kw_only=True)
class SFTConfig(SupervisedConfig):
    """Supervised fine-tuning on answers."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """Train a reward model on preference pairs."""

    loss_fn: str = option("log_sig", "two names for -log sigmoid(chosen - rejected)", choices=("log_sig", "log_exp"))
    test: bool = option(False, "a trial on 100 training and 10 evaluation rows")
    model_path: Location | None = option(None, f"a reward model's folder to go on from, or {_STATE_DICT}")


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Options):
    max_new_tokens: int | None = option(None, "most tokens in a reply (default: up to 128)", least=1)
    temperature: float = option(1.0, "divides the logits; in chat, 0 is greedy", least=0)
    top_k: int = option(0, "sample among the k likeliest tokens; 0 is all", least=0)
    top_p: float = option(1.0, "sample among the likeliest tokens that hold this much probability", above=0, most=1)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(SamplingConfig, TrainConfig):
    """Improve a policy against a reward, with PPO."""

    lr_scheduler: str = option("constant", "how the rate decays after the warm-up", choices=SCHEDULES)
    prompt_dataset: Dataset | None = option(None, f"{_DATA} (default: the embedded prompts)")
    max_input_len: int | None = option(None, "a longer prompt loses its oldest text (default: up to 512)", least=1)
    max_seq_len: int | None = option(None, "most tokens in a prompt and its reply together", least=2)

    rm_path: Location | None = option(None, _REWARD_MODEL)
    rm_label: str | None = option(None, _LABEL)
    rm_pretrain: Location | None = option(None, "the model under a state-dict --rm_path; alone, under a random head")
    rm_model: str | None = option(None, f"the reward model's family: {_FAMILY}")
    reward_fn: str | RewardFunction | None = option(None, "FILE.py:NAME of fn(prompts, completions, **columns)")
    normalize_rewards: bool = option(False, "standardize rewards by their running mean and deviation")
    reward_scale: float = option(1.0, "then multiply them by this", above=0)
    reward_clip: float | None = option(None, "then clip them to plus or minus this", above=0)
    missing_eos_penalty: float = option(0.0, "then subtract this from replies that never end", least=0)

    num_episodes: int = option(40, "collect-and-update cycles", least=1)
    num_collect_steps: int = option(1, "experience batches in an episode", least=1)
    experience_batch_size: int = option(32, "samples in an experience batch, for each rank", least=1)
    num_update_steps: int = option(2, "passes over an episode's samples", least=1)
    train_batch_size: int = option(16, "samples in an optimizer step, for each rank", least=1)

    kl_coef: float = option(0.05, "the penalty for each nat of KL; 0 also turns --max_kl off", least=0)
    kl_target: float | None = option(None, "adapt the penalty toward this KL, in nats a sequence", above=0)
    kl_horizon: int = option(2000, "the penalty adapts by about a fifth over this many samples", least=1)
    max_kl: float = option(100.0, "stop once KL is above this, in nats a sequence", above=0)

    critic_lr: float | None = option(
        None, "the critic's peak learning rate (default: --lr, or 5 times its default)", least=0
    )
    gamma: float = option(1.0, "the discount for each token", least=0, most=1)
    gae_lambda: float = option(0.95, "GAE's trade of variance for bias", least=0, most=1)
    whiten_advantages: bool = option(True, "standardize advantages over each episode")
    clip_range: float = option(0.2, "how far the probability ratio may move from 1", above=0)
    value_clip_range: float = option(0.2, "how far a value may move from the episode's estimate", above=0)

    pretrain_dataset: Dataset | None = option(None, "text or SFT rows whose loss is mixed into the policy's")
    ptx_coef: float = option(0.1, "c in (1 - c) * policy + c * ptx", least=0, most=1)
    ptx_batch_size: int = option(4, "such rows in an optimizer step, for each rank", least=1)


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(ComputeConfig):
    """Score texts or pairs with a reward model: a JSON line for each row."""

    rm_path: Location = required(_REWARD_MODEL)
    rm_pretrain: Location | None = option(None, "the model under a state-dict --rm_path")
    dataset: Dataset = required(_DATA)
    subset: str | None = option(None, "the configuration or sub-folder of a `datasets` data set")
    rm_label: str | None = option(None, _LABEL)
    batch_size: int = option(64, "rows scored at a time", least=1)
    max_len: int | None = option(None, "most tokens in a text (default: as in training, else the context)", least=2)


@dataclass(frozen=True, kw_only=True)
class ChatConfig(SamplingConfig, ComputeConfig):
    """Print a model's reply to one prompt."""

    pretrain: Location = required("a hub name, a model folder or an adapter folder")
    input: str = required("the prompt")
    model_path: Location | None = option(None, _STATE_DICT)
    model: str | None = option(None, "the model's family; inferred from --pretrain")
    template: str = option("auto", "none forces plain text, without a chat template", choices=("auto", "none"))
    seed: int = option(0, "decides the sampling")
