"""`coati sweep`: a YAML file -> runs, here or on Slurm -> their report."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from statistics import fmean

from filelock import FileLock, Timeout

from coati.config.comparing import reaches
from coati.config.experiments import ReportConfig, SweepConfig
from coati.config.secrets import without_secrets
from coati.distributed.terminal import say
from coati.errors import CoatiError, UserError, brief
from coati.runs.folder import is_run
from coati.tools.report import report, require_matplotlib
from coati.tools.report.runs import read_run
from coati.tools.sweep import local, slurm
from coati.tools.sweep.checks import Parser, check_suite
from coati.tools.sweep.jobs import NEW_ATTEMPT, Job, SweepFolder, secrets_of
from coati.tools.sweep.suite import Suite, read_suite


def sweep(config: SweepConfig, parse: Parser) -> str:
    """What to print. `parse` turns a command line into its config, so that no run starts until all are valid."""
    suite = read_suite(config.file)
    check_suite(suite, parse, config.file)
    folder = SweepFolder(Path(config.save_path or Path("runs", suite.name)), suite)
    due = list(_due(folder))
    scripts = []
    if due and (config.slurm or config.slurm_template):
        scripts = slurm.scripts(config.slurm_template, suite.name, folder, due, config.workers)
    require_matplotlib()
    if due and not scripts:
        local.check_gpus(due)
    if config.dry_run:
        for name, url in secrets_of(due).items():
            say(f"The sweep would set {name} to the file's URL at {without_secrets(url)}.")
        return "\n".join(scripts or [job.shell_line for job in due])
    if scripts:
        slurm.check_queue(folder)
    with _claimed(folder):
        folder.note(due)
        if scripts:
            ids = " and ".join(slurm.submit(scripts, folder, in_turn=bool(config.workers)))
            return f"Submitted {len(due)} runs as Slurm job {ids}. Each updates {folder.report} as it ends."
        local.run_all(due, config.workers or 1)
    return _conclude(suite, folder)


def _due(folder: SweepFolder) -> Iterator[Job]:
    for job in folder.jobs:
        if job.is_due:
            yield job
        else:
            commit = folder.record["runs"].get(job.trial.name, {}).get("commit")
            other = f", from commit {commit}" if commit and commit != folder.commit else ""
            say(f"Skipping {job.trial.name}: it is {'finished' if job.is_finished else 'running'}{other}.")


@contextmanager
def _claimed(folder: SweepFolder) -> Iterator[None]:
    path = folder.path
    in_use = UserError(f"--save_path {path} is in use by another sweep. Wait for it, or choose another.")
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / "sweep.lock").acquire(timeout=0)
    except Timeout:
        raise in_use from None
    except OSError as error:
        raise UserError(f"--save_path {path} cannot be written: {brief(error)}. Choose another folder.") from None
    with lock:
        if folder.has_changed():
            raise in_use
        yield


def _conclude(suite: Suite, folder: SweepFolder) -> str:
    started = tuple(job.path for job in folder.jobs if is_run(job.path))
    if started:
        report(ReportConfig(runs=started, output=folder.report))
    if problems := list(_shortfalls(suite, folder.jobs)):
        where = [f"The report is {folder.report}."] * bool(started)
        raise CoatiError("\n".join(["The sweep fell short.", *(f"  {problem}" for problem in problems), *where]))
    return str(folder.report)


def _shortfalls(suite: Suite, jobs: Sequence[Job]) -> Iterator[str]:
    """A sentence for each run that did not finish, and for each bound that a variant missed."""
    for variant, group in groupby(jobs, lambda job: job.trial.variant):
        seeds = list(group)
        if unfinished := [job for job in seeds if not job.is_finished]:
            yield from map(_why_unfinished, unfinished)
        else:
            yield from _missed_bounds(suite, variant, seeds)


def _missed_bounds(suite: Suite, variant: str, jobs: Sequence[Job]) -> Iterator[str]:
    runs = [read_run(job.path, job.trial.name) for job in jobs]
    for words, bounds, sign in (("at least", suite.at_least, 1), ("at most", suite.at_most, -1)):
        for key, bound in bounds.items():
            values = [value for run in runs if (value := run.result(key)) is not None]
            if len(values) < len(runs):
                yield f"{variant}: {key} must be {words} {bound:g}, but was not logged."
            elif not reaches(sign * fmean(values), sign * bound):
                yield f"{variant}: {key} must be {words} {bound:g}, but is {fmean(values):.4g}."


def _why_unfinished(job: Job) -> str:
    if not job.is_due:
        return f"{job.trial.name} is still running in another process."
    log = job.log.read_text("utf-8", "replace") if job.log.exists() else ""
    lines = log.rpartition(NEW_ATTEMPT)[2].strip().splitlines()
    # torchrun's own report comes after the cause.
    last = [line for line in lines if line.startswith("coati: error:")] or lines or ["It left no message."]
    return f"{job.trial.name} did not finish; see {job.log}. {last[-1]}"
