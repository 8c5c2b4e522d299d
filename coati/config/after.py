"""After training: write replies, measure them, and ship the model."""

import re
from dataclasses import dataclass

from coati.config.agents import EnvironmentOptions
from coati.config.common import EXPORT_DTYPES, ComputeConfig, LoadedModel, Location
from coati.config.data import DATA, DataOptions, Dataset
from coati.config.options import Options, option, positional, required
from coati.config.rewards import RewardOptions
from coati.config.sampling import SamplingConfig
from coati.config.tasks import TaskOptions
from coati.config.templates import TemplateOptions
from coati.errors import UserError


@dataclass(frozen=True, kw_only=True)
class RepliesConfig(
    TaskOptions, EnvironmentOptions, RewardOptions, SamplingConfig, TemplateOptions, DataOptions, ComputeConfig
):
    pretrain: Location | LoadedModel = required("a hub name, a model folder or an adapter folder")
    prompt_dataset: Dataset | None = option(None, f"{DATA}; an environment may do without")
    samples: int = option(4, "replies to each prompt", least=1)
    batch_size: int = option(64, "prompts at a time, over all ranks; with --seed, it decides the sampling", least=1)
    seed: int = option(0, "decides the sampling")
    max_datasets_size: int | None = option(
        None, "use only this many prompts, from the start; without data, reset the environment so often", least=1
    )
    max_input_len: int | None = option(None, "a longer prompt loses its oldest text (default: cut none)", least=1)
    max_seq_len: int | None = option(None, "most tokens in a prompt and its reply, or all its turns, together", least=2)
    rollout: str = option("native", "what generates the replies", choices=("native", "vllm"))
    tensor_parallel: int = option(1, "GPUs for each vLLM engine", least=1)
    rollout_memory: float | None = option(
        None, "the share of a GPU that vLLM takes (default: 0.3 beside another model, else 0.85)", above=0, most=1
    )
    distributed_timeout: float | None = option(
        None, "seconds that a rank waits for the others (default: 1800)", above=0, most=10**7
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt_dataset is None and not self.is_self_contained and not self.tasks:
            raise UserError("There is nothing to reply to. Give --prompt_dataset, or an environment that sets tasks.")
        if self.quantize and self.rollout == "vllm":
            raise UserError("--quantize is for --rollout native. Leave one of them out.")
        if self.min_score is not None:
            raise UserError("--min_score chooses among replies when they are trained on. Give it to `coati sft`.")


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(RepliesConfig):
    """Write replies to prompts, and score them: a JSON line for each prompt, which sft and dpo can read."""

    output: Location | None = option(None, "the JSON Lines file to write (default: stdout)")
    resume: bool = option(False, "go on where an earlier run left --output, or start afresh if there is none")
    overwrite: bool = option(False, "replace --output, if it exists")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.resume or self.overwrite) and self.output is None:
            raise UserError(f"--{'resume' if self.resume else 'overwrite'} needs --output. Give it, or leave that out.")


@dataclass(frozen=True, kw_only=True)
class EvalConfig(RepliesConfig):
    """Measure a model's replies, with 95% intervals, and say whether it beats another."""

    baseline: Location | LoadedModel | None = option(None, "a model to compare with, on the same prompts and seed")
    pass_threshold: float = option(1.0, "for pass@k, the least reward that passes")
    json: bool = option(False, "print JSON")
    output: Location | None = option(None, "write the model's samples to this JSON Lines file, as generate does")
    overwrite: bool = option(False, "replace --output, if it exists")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Options):
    """Write a model for shipping, in half precision and with a model card."""

    source: Location = positional("a run's folder, its best/, or one of its checkpoints/step-N", "DIR")
    output: Location = required("a new or empty folder")
    dtype: str = option("bf16", "the type of the exported weights", choices=EXPORT_DTYPES)
    pretrain: Location | LoadedModel | None = option(None, "for a checkpoint: the starting model, if it has moved")
    push_to_hub: str | None = option(None, "upload the export to this OWNER/NAME, a private repository")
    public: bool = option(False, "let the repository of --push_to_hub be public")
    trust_remote_code: bool = option(False, "let a model folder run its own Python code")
    plugin: Location | None = option(None, "a Python file to import first, which registers families")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.public and not self.push_to_hub:
            raise UserError("--public is for --push_to_hub. Give that, or leave it out.")
        if self.push_to_hub and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.push_to_hub):
            raise UserError(f"--push_to_hub is {self.push_to_hub!r:.200}, but must be OWNER/NAME.")
