"""`coati report`: run folders -> one HTML page, or a PNG of its curves."""

import importlib.util
import os
from pathlib import Path

from coati.config.experiments import ReportConfig
from coati.distributed.janitor import scratch
from coati.errors import UserError, brief
from coati.tools.report.curves import available, usual
from coati.tools.report.groups import StageRuns, by_stage
from coati.tools.report.runs import find_runs

__all__ = ["report", "require_matplotlib"]


def report(config: ReportConfig) -> Path:
    output = Path(config.output)
    if output.suffix.lower() not in (".html", ".htm", ".png"):
        raise UserError(f"--output {output} must end in .html for the page, or in .png for its curves.")
    require_matplotlib()
    from coati.tools.report.charts import png
    from coati.tools.report.page import page

    stages = _stages(config)
    if output.suffix.lower() != ".png":
        _write(output, page(stages).encode("utf-8", "replace"))
    elif drawn := [stage for stage in stages if stage.keys]:
        _write(output, png(drawn))
    else:
        raise UserError(f"--output {output} would be empty, as no run has a curve that changes. Try again later.")
    return output


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError('The report needs matplotlib. Install it from coati\'s folder with: pip install ".[report]"')


def _stages(config: ReportConfig) -> list[StageRuns]:
    stages = by_stage(find_runs(config.runs))
    if config.metrics is None:
        return [StageRuns(title, groups, usual(groups)) for title, groups in stages.items()]
    wanted = config.metrics.replace(",", " ").split()
    logged = {title: available(groups) for title, groups in stages.items()}
    known = sorted({key for keys in logged.values() for key in keys})
    if unknown := [key for key in wanted if key not in known]:
        raise UserError(f"--metrics {unknown[0]} is in none of the runs. Choose from: {', '.join(known)}.")
    return [
        StageRuns(title, groups, [key for key in wanted if key in logged[title]]) for title, groups in stages.items()
    ]


def _write(output: Path, content: bytes) -> None:
    """All at once, because a browser or another job of a sweep may have the same file open."""
    partial = output.with_name(f".{output.name}.{os.urandom(4).hex()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with scratch(partial):
            partial.write_bytes(content)
            partial.replace(output)
    except OSError as error:
        raise UserError(f"--output {output} cannot be written: {brief(error)}. Choose another path.") from None
