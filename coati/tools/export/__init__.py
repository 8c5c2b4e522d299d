"""`coati export`: a run, its `best/` or a checkpoint -> a folder to ship."""

import glob
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi

from coati.assembly.arguments import require_type
from coati.config.after import ExportConfig
from coati.config.paths import check_paths
from coati.config.plugins import import_file
from coati.distributed.janitor import scratch
from coati.distributed.slurm import is_one_of_several
from coati.distributed.world import World
from coati.errors import CoatiError, TrainingError, UserError, brief
from coati.models import export as write_model
from coati.runs.checkpoints import WRITE_ERRORS
from coati.runs.console import console
from coati.runs.disk import become_only_writer, missing_folders, remove
from coati.strategies.precision import DTYPES
from coati.tools.export.card import card
from coati.tools.export.trained import Trained, find_trained

log = logging.getLogger(__name__)

_HIDDEN = ".coati-export"
# A server that finds one of these, left by an earlier model, may take it in place of the new one's.
_MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*", "adapter_*", "consolidated*", "params.json"),
    *("config.json", "*_config.json", "tokenizer*", "tekken.json", "vocab.*", "merges.txt", "*.model"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)


def export(config: ExportConfig) -> Path:
    """Write the model, with any adapter merged, its tokenizer and a model card to `config.output`. Gives that path."""
    require_type(config, ExportConfig, "config")
    check_paths(config)
    if is_one_of_several():
        raise UserError("An export is the work of one process. Run it without torchrun or srun.")
    output = Path(config.output)
    with console(World()):
        if config.plugin is not None:
            import_file(config.plugin, f"--plugin {config.plugin}")
        with _staging_for(output) as staging:
            trained = find_trained(config)
            if config.push_to_hub:
                open_repository(config.push_to_hub, config.public)
            try:
                _write(trained, config, staging, output)
            except WRITE_ERRORS as error:
                raise TrainingError(f"--output {output} cannot be written: {brief(error)}. Mend that.") from None
        log.info("Exported to %s, in %s.", output, config.dtype)
        if config.push_to_hub:
            log.info("Uploaded to %s.", upload(output, config.push_to_hub))
    return output


@contextmanager
def _staging_for(output: Path) -> Iterator[Path]:
    """Lock `output` against other exports, and give a hidden folder inside it, so that a failure leaves no half."""
    hidden, made = output / _HIDDEN, missing_folders(output)
    _require_empty(output)
    try:
        hidden.mkdir(parents=True, exist_ok=True)
        lock = (hidden / "lock").open("ab")
    except OSError as error:
        raise UserError(f"--output {output} cannot be written: {brief(error)}. Choose another folder.") from None
    with lock:
        if not become_only_writer(lock):
            raise UserError(f"--output {output} is being written by another export. Wait for it, or choose another.")
        with scratch(hidden, made):
            _require_empty(output)  # another export may have ended meanwhile
            remove([staging := hidden / "model"])  # a power cut may have left one
            yield staging
            lock.close()  # NFS cannot remove a file that is open


def _require_empty(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(entry.name != _HIDDEN for entry in output.iterdir())):
        raise UserError(f"--output {output} exists, and is no empty folder. Choose another, or remove it.")


def _write(trained: Trained, config: ExportConfig, staging: Path, output: Path) -> None:
    write_model(trained.network, trained.weights, staging, DTYPES[config.dtype])
    remove([staging / "adapter", staging / "base"])  # they are merged in, and name paths on this machine
    (staging / "README.md").write_text(card(trained, config), "utf-8", "replace")
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == "config.json"):  # nothing loads without it
        entry.rename(output / entry.name)


def open_repository(name: str, public: bool) -> None:
    """Create or check the repository of --push_to_hub. This comes first, so that a missing token costs no time."""
    api = HfApi()
    with _explained(UserError, f"--push_to_hub {name} cannot be opened", "Check the name, and `hf auth login`"):
        api.create_repo(name, private=not public, exist_ok=True)
        is_private = public or api.repo_info(name).private
    if not is_private:
        raise UserError(f"--push_to_hub {name} exists, and anyone can read it. Add --public, or choose another name.")


def upload(folder: Path, name: str) -> str:
    """Replace the repository's model, and give its address. Its other files stay."""
    api, again = HfApi(), f"try `hf upload {name} {folder}`, and delete any earlier weights there"
    with _explained(TrainingError, "The upload failed", f"The export in {folder} is whole: {again}"):
        outdated = [glob.escape(file) for file in api.list_repo_files(name) if _is_of_a_model(file)]
        api.upload_folder(
            repo_id=name, folder_path=folder, delete_patterns=outdated or None, commit_message="Export with coati"
        )
    return f"{api.endpoint}/{name}"


def _is_of_a_model(file: str) -> bool:
    if "/" in file:
        return file.startswith("additional_chat_templates/")
    return any(fnmatch(file, pattern) for pattern in _MODEL_FILES)


@contextmanager
def _explained(kind: type[CoatiError], problem: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its own, or those of its HTTP client
        raise kind(f"{problem}: {brief(error)}. {cure}.") from error
