"""What a sweep's runs fell short of."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean

from coati.config.comparing import reaches
from coati.tools.report.runs import read_run
from coati.tools.sweep.jobs import NEW_ATTEMPT, Job
from coati.tools.sweep.suite import Suite


def shortfalls(suite: Suite, jobs: Sequence[Job]) -> Iterator[str]:
    for variant, seeds in groupby(jobs, lambda job: job.trial.variant):
        own = list(seeds)
        if unfinished := [job for job in own if not job.is_finished]:
            yield from map(_why_unfinished, unfinished)
        else:
            yield from _missed_bounds(suite, variant, own)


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
