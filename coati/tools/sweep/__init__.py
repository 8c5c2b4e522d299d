"""`coati sweep`: a YAML file -> runs, here or on Slurm -> their report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from coati.config.experiments import ReportConfig, SweepConfig
from coati.config.secrets import without_secrets
from coati.distributed.terminal import say
from coati.errors import CoatiError, UserError, brief
from coati.runs.folder import is_run
from coati.tools.report import report, require_matplotlib
from coati.tools.sweep import local, slurm
from coati.tools.sweep.checks import Parser, check_suite
from coati.tools.sweep.jobs import Job, SweepFolder, secrets_of
from coati.tools.sweep.suite import Suite, read_suite
from coati.tools.sweep.verdict import shortfalls

__all__ = ["sweep"]


def sweep(config: SweepConfig, parse: Parser) -> str:
    """What to print. `parse` turns a command line into its config, so that no run starts until all are valid."""
    suite = read_suite(config.file)
    check_suite(suite, parse, config.file)
    folder = SweepFolder(Path(config.save_path or Path("runs", suite.name)), suite)
    due = _due(folder)
    scripts = []
    if due and (config.slurm or config.slurm_template):
        scripts = slurm.scripts(config.slurm_template, suite.name, folder, due, config.workers)
    require_matplotlib()
    if due and not scripts:
        local.check_gpus(due)
    if config.dry_run:
        for name, url in secrets_of(due).items():
            say(f"The sweep would set {name} to the file's --reward_url at {without_secrets(url)}.")
        return "\n".join(scripts or [job.shell_line for job in due])
    if scripts:
        slurm.check_queue(folder)
    with _claimed(folder):
        folder.note(due)
        if scripts:
            ids = " and ".join(_submit(scripts, folder, in_turn=bool(config.workers)))
            return f"Submitted {len(due)} runs as Slurm job {ids}. Each updates {folder.report} as it ends."
        local.run_all(due, config.workers or 1)
    return _conclude(suite, folder)


def _submit(scripts: list[str], folder: SweepFolder, in_turn: bool) -> list[str]:
    """The arrays' ids. Each is noted at once, as sbatch may refuse the next."""
    ids: list[str] = []
    for number, script in enumerate(scripts, 1):
        ids.append(slurm.submit(script, folder, number, after=ids[-1] if ids and in_turn else None))
        folder.note([], slurm_job=",".join(ids))
    return ids


def _due(folder: SweepFolder) -> list[Job]:
    due = [job for job in folder.jobs if job.is_due]
    paths = {job.path for job in due}
    for job in (job for job in folder.jobs if job.path not in paths):
        commit = folder.commit_of(job)
        other = f", from commit {commit}" if commit and commit != folder.commit else ""
        say(f"Skipping {job.trial.name}: it is {'finished' if job.is_finished else 'running'}{other}.")
    return due


@contextmanager
def _claimed(folder: SweepFolder) -> Iterator[None]:
    path = folder.path
    in_use = UserError(f"--save_path {path} is in use by another sweep. Wait for it, or choose another.")
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / "sweep.lock")
        lock.acquire(timeout=0)
    except Timeout:
        raise in_use from None
    except OSError as error:
        raise UserError(f"--save_path {path} cannot be written: {brief(error)}. Choose another folder.") from None
    try:
        if folder.has_changed():
            raise in_use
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
