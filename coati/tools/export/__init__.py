"""`coati export`: a run, its `best/` or a checkpoint -> a folder to ship."""

import logging
import tempfile
from pathlib import Path

from coati.config.after import ExportConfig
from coati.config.paths import check_paths
from coati.config.plugins import import_file
from coati.distributed.slurm import is_one_of_several
from coati.distributed.world import World
from coati.errors import TrainingError, UserError, brief
from coati.models import export as write_model
from coati.runs.checkpoints import WRITE_ERRORS
from coati.runs.console import console
from coati.runs.replacing import install, remove
from coati.strategies.precision import DTYPES
from coati.tools.export.card import card
from coati.tools.export.hub import open_repository, upload
from coati.tools.export.trained import Trained, find_trained
from coati.trainer.arguments import require_type

log = logging.getLogger(__name__)


def export(config: ExportConfig) -> Path:
    """Write the model, with any adapter merged, its tokenizer and a model card to `config.output`. Gives that path."""
    require_type(config, ExportConfig, "config")
    check_paths(config)
    if is_one_of_several():
        raise UserError("An export is the work of one process. Run it without torchrun or srun.")
    output = Path(config.output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output {output} exists, and is no empty folder. Choose another, or remove it.")
    with console(World()):
        if config.plugin is not None:
            import_file(config.plugin, f"--plugin {config.plugin}")
        trained = find_trained(config)
        if config.push_to_hub:
            open_repository(config.push_to_hub, config.public)
        try:
            _write(trained, config, output)
        except WRITE_ERRORS as error:
            raise TrainingError(f"--output {output} cannot be written: {brief(error)}. Mend that.") from None
        log.info("Exported to %s, in %s.", output, config.dtype)
        if config.push_to_hub:
            log.info("Uploaded to %s.", upload(output, config.push_to_hub))
    return output


def _write(trained: Trained, config: ExportConfig, output: Path) -> None:
    """Beside `output` first, so that a failure leaves no half of a model."""
    beside = output.resolve().parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".coati-export-", dir=beside) as name:
        staging = Path(name)
        write_model(trained.network, trained.weights, staging, DTYPES[config.dtype])
        remove([staging / "adapter", staging / "base"])  # they are merged in, and name paths on this machine
        (staging / "README.md").write_text(card(trained, config), "utf-8", "replace")
        output.mkdir(exist_ok=True)
        install(staging, output)
