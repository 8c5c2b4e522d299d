"""`coati sweep`: a YAML file -> runs, here or on Slurm -> their report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from coati.config import TrainConfig
from coati.config.experiments import ReportConfig, SweepConfig
from coati.config.options import Options, each
from coati.errors import CoatiError, UserError, brief
from coati.runs.folder import is_run
from coati.tools.report import report, require_matplotlib
from coati.tools.sweep import local, slurm
from coati.tools.sweep.jobs import Job, SweepFolder
from coati.tools.sweep.suite import Suite, Trial, read_suite
from coati.tools.sweep.verdict import shortfalls

__all__ = ["sweep"]

Parser = Callable[[Sequence[str]], Options]


def sweep(config: SweepConfig, parse: Parser) -> str:
    """What to print. `parse` turns a command line into its config, so that no run starts until all are sound."""
    suite = read_suite(config.file)
    for trial in suite.trials:
        _check(trial, parse, config.file)
    folder = SweepFolder(Path(config.save_path or Path("runs", suite.name)), suite)
    due = _due(folder)
    script = None
    if due and (config.slurm or config.slurm_template):
        script = slurm.script(config.slurm_template, suite.name, folder, due, config.workers)
    if config.dry_run:
        return script or "\n".join(job.shell_line for job in due)
    require_matplotlib()
    if script:
        slurm.check_queue(folder)
    elif due:
        local.check_gpus(due)
    with _claimed(folder.path):
        folder.note(due)
        if script:
            folder.note([], slurm_job=(number := slurm.submit(script, folder)))
            return f"Submitted {len(due)} runs as Slurm job {number}. Each updates {folder.report} as it ends."
        local.run_all(due, config.workers or 1)
    return _conclude(suite, folder)


def _check(trial: Trial, parse: Parser, file: str | Path) -> None:
    try:
        config = parse(trial.arguments)
    except UserError as error:
        raise UserError(f"{file}, run {trial.name}: {error}") from None
    if not isinstance(config, TrainConfig):
        raise UserError(f"{file}: `command` is {trial.arguments[0]}, but must be a trainer, such as sft or ppo.")
    flags = [argument[2:].partition("=")[0] for argument in trial.arguments[1:]]
    for flag in flags:
        if flags.count(flag) > 1 and len(each(getattr(config, flag, None))) < 2:
            raise UserError(f"{file}: `{flag}` takes one value, not a list. To try each, put it under `grid`.")


def _due(folder: SweepFolder) -> list[Job]:
    due = [job for job in folder.jobs if job.is_due]
    for job in (job for job in folder.jobs if job not in due):
        commit = folder.commit_of(job)
        other = f", from commit {commit}" if commit and commit != folder.commit else ""
        local.say(f"Skipping {job.trial.name}: it is {'finished' if job.is_finished else 'running'}{other}.")
    return due


@contextmanager
def _claimed(path: Path) -> Iterator[None]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / "sweep.lock")
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"--save_path {path} is in use by another sweep. Wait for it, or choose another.") from None
    except OSError as error:
        raise UserError(f"--save_path {path} cannot be written: {brief(error)}. Choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


def _conclude(suite: Suite, folder: SweepFolder) -> str:
    started = tuple(job.path for job in folder.jobs if is_run(job.path))
    if started:
        report(ReportConfig(runs=started, output=folder.report))
    if problems := list(shortfalls(suite, folder.jobs)):
        where = [f"The report is {folder.report}."] * bool(started)
        raise CoatiError("\n".join(["The sweep fell short.", *(f"  {problem}" for problem in problems), *where]))
    return str(folder.report)
