"""`coati report`: run folders -> one HTML page, or a PNG of its curves."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from coati.config.experiments import ReportConfig
from coati.distributed.janitor import scratch
from coati.errors import UserError, brief, require_extra
from coati.runs.folder import is_live, read_record
from coati.tools.report.curves import available, usual
from coati.tools.report.groups import StageRuns, by_stage
from coati.tools.report.runs import find_runs, run_paths
from coati.tools.report.samples import SampleReader

__all__ = ["report", "require_matplotlib"]

POLL_SECONDS = 1.0
_FILES = ("run.json", "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")
_ENDED = ("finished", "stopped", "failed")  # a run that was cut short may well be resumed


def report(config: ReportConfig) -> Path:
    output = Path(config.output)
    if output.suffix.lower() not in (".html", ".htm", ".png"):
        raise UserError(f"--output {output} must end in .html for the page, or in .png for its curves.")
    if config.watch and output.suffix.lower() == ".png":
        raise UserError("--watch keeps a page up to date, not a picture. Give an --output that ends in .html.")
    require_matplotlib()
    from coati.tools.report.charts import png
    from coati.tools.report.page import page

    reader = SampleReader()
    if config.watch:
        _watch(config, output, reader)
    elif output.suffix.lower() != ".png":
        _write(output, page(_stages(config), reader))
    elif drawn := [stage for stage in _stages(config) if stage.keys]:
        _write(output, png(drawn))
    else:
        raise UserError(f"--output {output} would be empty, as no run has a curve that changes. Try again later.")
    return output


def _watch(config: ReportConfig, output: Path, reader: SampleReader) -> None:
    """Write the page again whenever a run changes. There is no server: an open page polls a script beside it."""
    from coati.tools.report.page import Watch, page

    script = output.with_name(f"{output.name}.js")
    shown, problem = None, None
    with scratch(script):
        while not all(read_record(Path(folder)).get("status") in _ENDED for folder in config.runs):
            began = time.monotonic()
            try:
                if (state := _state(config)) != shown:
                    version = os.urandom(8).hex()
                    _write(output, page(_stages(config), reader, Watch(script.name, version)))
                    _write(script, f'follow("{version}");\n')
                    if shown is None:
                        print(f"coati: open {output.absolute().as_uri()}. Ctrl-C stops watching.", file=sys.stderr)
                    shown, problem = state, None
            except UserError as error:  # a run may be moved aside at any time, or the disk be full for a while
                if shown is None:
                    raise
                if problem != (problem := str(error)):
                    print(f"coati: warning: the page is behind. {problem}", file=sys.stderr)
            time.sleep(max(POLL_SECONDS, 2 * (time.monotonic() - began)))  # the run needs the processor more
        _write(output, page(_stages(config), reader))


def _state(config: ReportConfig) -> list[object]:
    """Something that changes whenever the page would."""
    state: list[object] = []
    for path in run_paths(config.runs):
        state += [path, read_record(path).get("status") == "running" and is_live(path)]
        for name in _FILES:
            with suppress(OSError):
                stat = (path / name).stat()
                state.append((name, stat.st_size, stat.st_mtime_ns))
    return state


def require_matplotlib() -> None:
    require_extra("report", "The report", package="matplotlib")


def _stages(config: ReportConfig) -> list[StageRuns]:
    stages = by_stage(find_runs(config.runs))
    if config.metrics is None:
        return [StageRuns(title, groups, usual(groups)) for title, groups in stages.items()]
    wanted = config.metrics.replace(",", " ").split()
    logged = {title: available(groups) for title, groups in stages.items()}
    known = sorted({key for keys in logged.values() for key in keys})
    may_come = config.watch and not known  # the run has yet to make its first step
    if not may_come and (unknown := [key for key in wanted if key not in known]):
        raise UserError(f"--metrics {unknown[0]} is in none of the runs. Choose from: {', '.join(known)}.")
    return [
        StageRuns(title, groups, [key for key in wanted if key in logged[title]]) for title, groups in stages.items()
    ]


def _write(output: Path, content: bytes | str) -> None:
    """All at once, because a browser or another job of a sweep may have the same file open."""
    partial = output.with_name(f".{output.name}.{os.urandom(4).hex()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with scratch(partial):
            partial.write_bytes(content.encode("utf-8", "replace") if isinstance(content, str) else content)
            partial.replace(output)
    except OSError as error:
        raise UserError(f"--output {output} cannot be written: {brief(error)}. Choose another path.") from None
