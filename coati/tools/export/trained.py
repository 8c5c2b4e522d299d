"""A run's folder, its `best/` or a checkpoint -> the model that it holds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from coati.assembly import Assembly
from coati.assembly.builders import codec_of
from coati.config import DPOConfig, RewardConfig, RLConfig, SFTConfig, TrainConfig
from coati.config.after import ExportConfig
from coati.config.common import LoraOptions
from coati.config.data import DataOptions
from coati.config.templates import TemplateOptions
from coati.data import Conversation
from coati.data.splits import answer_rows, pair_rows, prompt_rows
from coati.distributed.world import World
from coati.errors import UserError, brief, written
from coati.models import ActorNetwork, Network, RewardNetwork, Source
from coati.recipes.builders import ModelBuilder
from coati.runs.checkpoints import Checkpoint
from coati.runs.folder import read_record
from coati.strategies import create_strategy

# A checkpoint is data: its --plugin, --reward_fn and --trust_remote_code are never followed.
_SETTINGS = {
    *("pretrain", "model", "model_path", "loralib_alpha", "lora_rank", "seed", "train_vision", "max_image_pixels"),
    *("dataset", "prompt_dataset", "pretrain_dataset", "max_datasets_size"),
    *(setting.name for kind in (LoraOptions, TemplateOptions, DataOptions) for setting in fields(kind)),
}
_CONFIGS: dict[str, type[TrainConfig]] = {"sft": SFTConfig, "reward": RewardConfig}


@dataclass(frozen=True)
class Trained:
    network: Network
    weights: Iterable[tuple[str, Tensor]]  # to put into it
    run: Path | None  # the folder with its logs
    record: Mapping[str, Any]  # its command and settings; empty for a model from elsewhere
    step: int | None  # None: the last


def find_trained(config: ExportConfig) -> Trained:
    folder = Path(config.source)
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the --save_path of a run, its best/, or a checkpoint.")
    if (folder / "manifest.json").exists():
        return _from_checkpoint(folder, config)
    if config.pretrain is not None:
        raise UserError(f"--pretrain is for a checkpoint, but {folder} is none. Leave it out.")
    run = folder.resolve().parent if folder.resolve().name == "best" and not read_record(folder) else folder
    record = read_record(run)
    if record.get("command") == "demo":
        raise UserError(f"{folder} holds the runs of a demo. Give one of them, such as {folder / 'ppo'}.")
    if run == folder and record and record.get("status") != "finished" and not record.get("stop_reason"):
        saved = sorted(folder.glob("checkpoints/step-*[0-9]"))
        cure = f"Give a checkpoint, such as {saved[-1]}" if saved else "It has no checkpoint either: run it again"
        raise UserError(f"The run in {folder} has not finished, so it has no model of its own. {cure}.")
    source = Source.open(folder, "The model in", trust_remote_code=config.trust_remote_code)
    network: Network
    if source.was_classifier:
        network = RewardNetwork(source.as_classifier())
    else:
        codec_of(source).reader.save_response_template()  # a model from elsewhere may have none yet
        network = ActorNetwork(source.as_language_model())
    return Trained(network, (), run, record, None if run == folder else record.get("best_episode"))


def _from_checkpoint(folder: Path, export: ExportConfig) -> Trained:
    """It holds only the trained tensors, so the run's model is built again as the run built it."""
    try:
        checkpoint = Checkpoint(folder)
    except (OSError, ValueError) as error:
        raise UserError(f"The checkpoint {folder} is damaged ({brief(error)}). Give an earlier one.") from None
    state = checkpoint.state
    role, config = "actor" if "actor" in state["engines"] else "model", _config_of(state, export)
    builder = ModelBuilder(config)
    try:
        model = builder.reward_model_to_train() if isinstance(config, RewardConfig) else builder.actor()
    except UserError as error:
        raise UserError(f"{folder} needs the model that its run started from. {written(error)}") from None
    assembly = Assembly(create_strategy("naive", World()), {role: model}, config, state["bare_models"])
    _check_fingerprints(assembly, state, folder)
    _restore_template(assembly, config, state)
    kind = RewardNetwork if isinstance(config, RewardConfig) else ActorNetwork
    network = kind(assembly.source, assembly.tunings[role])
    names = [name for name, weight in network.named_parameters() if weight.requires_grad]
    weights = ((name, checkpoint.tensor(f"{role}/{name}/weight")) for name in names)
    run = folder.resolve().parents[1]
    is_its_run = folder.resolve().parent.name == "checkpoints" and read_record(run)
    return Trained(network, weights, run if is_its_run else None, state, state["trainer"]["step"])


def _config_of(state: Mapping[str, Any], export: ExportConfig) -> TrainConfig:
    kind = RLConfig if "actor" in state["engines"] else _CONFIGS.get(state["command"], DPOConfig)
    known = _SETTINGS.intersection(setting.name for setting in fields(kind))
    settings = {name: value for name, value in state["settings"].items() if name in known}
    if export.pretrain is not None:
        settings |= {"pretrain": export.pretrain}
    elif state["settings"]["pretrain"] == "<loaded model>":
        raise UserError(f"The run of {export.source} started from a loaded model. Pass that as --pretrain.")
    return kind(**settings, trust_remote_code=export.trust_remote_code)


def _check_fingerprints(assembly: Assembly, state: Mapping[str, Any], folder: Path) -> None:
    for role, now in assembly.fingerprints().items():
        if state["models"].get(role, now)["hash"] == now["hash"]:
            continue
        if role == assembly.main_role:
            raise UserError(f"{now['name']} is not the model that {folder} started from. Give that as --pretrain.")
        raise UserError(f"{folder} was trained with a LoraConfig, which it lacks. Finish its run with --resume.")


def _restore_template(assembly: Assembly, config: TrainConfig, state: Mapping[str, Any]) -> None:
    """Give the model its run's chat template. If neither it nor the checkpoint has one, the run's rows decide again."""
    codec = codec_of(assembly.source, config)
    if "chat_template" in state:
        assembly.source.tokenizer.chat_template = state["chat_template"]
    is_decided = "chat_template" in state or assembly.source.tokenizer.chat_template
    codec.choose_template(config.template, () if is_decided else _conversations(config))
    assembly.use_template(codec)


def _conversations(config: Any) -> Iterator[Conversation]:
    try:
        if isinstance(config, RLConfig):
            prompts, _, ptx = prompt_rows(config)
            yield from (*(prompt.conversation for prompt in prompts), *ptx)
        elif isinstance(config, SFTConfig):
            yield from answer_rows(config)[0]
        else:
            yield from (pair.chosen for pair in pair_rows(config)[0])
    except UserError as error:
        raise UserError(f"This checkpoint needs its run's rows, to find its chat template. {written(error)}") from None
