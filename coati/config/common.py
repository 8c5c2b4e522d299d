"""The settings that several commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from coati.config.data import DataOptions, Dataset
from coati.config.options import Options, option
from coati.config.templates import TemplateOptions
from coati.errors import UserError

Location = str | Path
WIDTHS = ("8bit", "4bit")


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Options):
    lora_alpha: float | None = option(None, "LoRA's scale is this over the rank (default: twice the rank)", above=0)
    lora_targets: tuple[str, ...] = option(
        (), "the layers that get LoRA, such as q_proj v_proj (default: the blocks' linear layers, but no routers)"
    )
    continue_adapter: bool = option(False, "train the adapter at --pretrain further, instead of merging it first")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_targets and self.continue_adapter:
            raise UserError("--continue_adapter keeps the adapter's own layers. Leave --lora_targets out.")
        if self.lora_targets and not getattr(self, "lora_rank", 0):
            raise UserError("--lora_targets needs --lora_rank. Add that, or leave both out to train all weights.")


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions(Options):
    quantize: str | None = option(
        None, "hold the model's frozen weights in fewer bits; to train, QLoRA", choices=WIDTHS
    )


@runtime_checkable
class LoadedModel(Protocol):
    """A model of `transformers`, `peft` or `coati.models`."""

    @property
    def config(self) -> Any: ...


SCHEDULES = ("constant", "linear", "cosine")
EXPORT_DTYPES = ("fp32", "bf16", "fp16")
FAMILY = "gpt2, bloom, opt, llama, roberta or deberta"
_STRATEGIES = (
    "naive, ddp, fsdp, colossalai_zero2, colossalai_zero2_cpu, colossalai_gemini, "
    "deepspeed_zero1, deepspeed_zero2, deepspeed_zero3 or accelerate"
)
STATE_DICT = "a ColossalChat state-dict file to load over --pretrain"
REWARD_MODEL = "a `coati reward` folder, any sequence classifier, or a ColossalChat state-dict file"
LABEL = "the label to reward, where the classifier has several (default: the positive one)"


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(QuantizationOptions):
    precision: str = option("auto", "auto is bf16 where the processor has it", choices=("auto", "fp32", "bf16", "fp16"))
    micro_batch_tokens: int | None = option(
        None, "most tokens in one pass (default: 8192 on a GPU, else 2048; fewer if only that fits)", least=1
    )
    max_image_pixels: int | None = option(
        None, "scale images down to at most this many pixels (default: as the model's processor does)", least=1
    )
    trust_remote_code: bool = option(False, "let a model folder run its own Python code")
    plugin: Location | None = option(None, "a Python file to import first, which registers strategies or families")
    loralib_alpha: float = option(1.0, "the lora_alpha of unmerged loralib weights in a state-dict file", above=0)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(ComputeConfig):
    pretrain: Location | LoadedModel | None = option(
        None, "the model to start from: a hub name, a model folder or an adapter folder"
    )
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
    compile: bool | None = option(None, "compile the models' blocks (default: on a GPU, if the run is long)")
    seed: int = option(0, "decides data order, new weights and sampling")
    distributed_timeout: float | None = option(
        None, "seconds that a rank waits for the others (default: 1800)", above=0, most=10**7
    )


@dataclass(frozen=True, kw_only=True)
class RunConfig(EngineConfig):
    save_path: Location | None = option(None, "the folder for the run (default: runs/<command>-<time>)")
    overwrite: bool = option(False, "replace an earlier run in --save_path instead of moving it aside")
    log_with: str | None = option(None, "also log to wandb, tensorboard or wandb,tensorboard")
    use_wandb: bool = option(False, "the same as --log_with wandb")


@dataclass(frozen=True, kw_only=True)
class DemoConfig(RunConfig):
    """All three stages on the embedded data, with replies before and after PPO."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TemplateOptions, LoraOptions, DataOptions, RunConfig):
    model: str | None = option(None, f"{FAMILY}; inferred from --pretrain, and alone it builds a tiny random model")
    model_path: Location | None = option(None, STATE_DICT)
    train_vision: bool = option(
        False, "also train the tower that reads images and its projector, with LoRA if that is on"
    )
    lr: float | Literal["auto"] | None = option(
        "auto", "peak learning rate; auto follows the trainer and the model's width, and is higher for LoRA", least=0
    )
    lr_scheduler: str = option("cosine", "how the rate decays after the warm-up", choices=SCHEDULES)
    warmup_steps: int = option(0, "optimizer steps over which the rate rises", least=0)
    weight_decay: float = option(0.0, "AdamW's decay, on matrices only", least=0)
    adam_eps: float = option(1e-6, "AdamW's epsilon; its betas are 0.9 and 0.999", above=0)
    max_grad_norm: float = option(1.0, "clip gradients to this norm; 0 turns clipping off", least=0)
    dataset_weights: float | Sequence[float] | None = option(
        None, "the share of each --dataset or --prompt_dataset in a batch (default: all their rows alike)", least=0
    )
    max_datasets_size: int | None = option(None, "use only this many training rows, from the start", least=1)
    eval_dataset: Dataset | None = option(None, "held-out rows, evaluated at the end")
    eval_every: int | None = option(None, "also evaluate every so many steps (RL: episodes)", least=1)
    eval_start: bool = option(True, "also evaluate the starting model, for run.json and the report")
    export_dtype: str = option("fp32", "the type of the weights that the run saves", choices=EXPORT_DTYPES)
    save_minutes: float = option(
        15.0, "write a checkpoint at least this often, and keep the last until the run ends; 0 turns that off", least=0
    )
    save_every: int | None = option(None, "also write a checkpoint every so many steps (RL: episodes)", least=1)
    keep_checkpoints: int = option(2, "how many checkpoints are kept, beside that of --save_minutes", least=1)
    need_optim_ckpt: bool = option(False, "write a checkpoint at the end too, so that the run can be taken further")
    resume: bool = option(False, "go on from the newest checkpoint in --save_path, or start afresh if there is none")
    log_interval: int = option(1, "steps between reports to the bar, wandb and TensorBoard", least=1)
