"""The titled groups of `--help`. A flag's group follows from the config class that first declares it."""

import re
from dataclasses import MISSING, Field, fields
from typing import Any

from coati.config.options import Options

MAIN = "main flags"

_MAIN_FLAGS = (
    *("pretrain", "teacher", "dataset", "prompt_dataset", "rm_path", "reward_fn", "input", "save_path"),
    *("baseline", "samples", "output"),
    *("algorithm", "strategy", "lora_rank", "lr", "max_epochs", "batch_size", "num_episodes"),
)
# In the order shown. A class that is not here gets a title from its name, and comes before these.
_TITLES = {
    "RLConfig": "reinforcement learning",
    "SupervisedConfig": "batches and length",
    "RepliesConfig": "prompts and replies",
    "TaskOptions": "prompts and replies",
    "RewardOptions": "rewards",
    "ToolOptions": "tools and environments",
    "EnvironmentOptions": "tools and environments",
    "SamplingConfig": "sampling",
    "DataOptions": "data",
    "TemplateOptions": "data",
    "TrainConfig": "optimizer and training",
    "RunConfig": "saving, evaluation and logging",
    "LoraOptions": "LoRA and quantization",
    "QuantizationOptions": "LoRA and quantization",
    "ModelFiles": "loading models",
    "EngineConfig": "speed and memory",
    "ComputeConfig": "speed and memory",
    "PlacementOptions": "generation engines and clusters",
}
# Flags that users would look for beside those of another class.
_BESIDE = {
    r"(save|eval|log|export)_\w+|\w+_(checkpoints|ckpt)|resume": "RunConfig",
    r"model|model_path|loralib_alpha|trust_remote_code|plugin": "ModelFiles",
    r"max_datasets_size|dataset_weights|tasks|max_image_pixels": "DataOptions",
    r"seed": "TrainConfig",
}


def flag_groups(config: type[Options]) -> dict[str, list[Field[Any]]]:
    groups: dict[str, list[Field[Any]]] = {MAIN: []}
    for setting in fields(config):
        groups.setdefault(_title(setting, config), []).append(setting)
    groups[MAIN].sort(key=lambda setting: _MAIN_FLAGS.index(setting.name) if setting.name in _MAIN_FLAGS else -1)
    order = list(_TITLES.values())
    return dict(sorted(groups.items(), key=lambda group: order.index(group[0]) if group[0] in order else -1))


def _title(setting: Field[Any], config: type[Options]) -> str:
    if setting.default is MISSING or setting.name in _MAIN_FLAGS:
        return MAIN
    declarers = [kind for kind in config.__mro__ if setting.name in getattr(kind, "__dataclass_fields__", ())]
    if declarers == [config]:  # the command's own
        return _title_of(config.__name__)
    beside = (name for flags, name in _BESIDE.items() if re.fullmatch(flags, setting.name))
    return _title_of(next(beside, declarers[-1].__name__))


def _title_of(name: str) -> str:
    """ToolOptions -> tool flags; PPOConfig -> PPO flags"""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z][a-z]+", re.sub("(Options|Config)$", "", name))
    return _TITLES.get(name) or " ".join([*(word if word.isupper() else word.lower() for word in words), "flags"])
