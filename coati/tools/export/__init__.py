"""`coati export`: a run, its `best/` or a checkpoint -> a folder to ship."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from coati.config.after import ExportConfig
from coati.config.paths import check_paths
from coati.config.plugins import import_file
from coati.distributed.janitor import scratch
from coati.distributed.slurm import is_one_of_several
from coati.distributed.world import World
from coati.errors import TrainingError, UserError, brief
from coati.models import export as write_model
from coati.runs.checkpoints import WRITE_ERRORS
from coati.runs.console import console
from coati.runs.disk import become_only_writer, missing_folders, remove
from coati.strategies.precision import DTYPES
from coati.tools.export.card import card
from coati.tools.export.hub import open_repository, upload
from coati.tools.export.trained import Trained, find_trained
from coati.trainer.arguments import require_type

log = logging.getLogger(__name__)

_HIDDEN = ".coati-export"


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
    with ExitStack() as stack:
        if not become_only_writer(stack.enter_context(lock)):
            raise UserError(f"--output {output} is being written by another export. Wait for it, or choose another.")
        stack.enter_context(scratch(hidden, made))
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
