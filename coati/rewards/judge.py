"""A language model as a reward. It scores the replies of a group side by side, against a rubric."""

import asyncio
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import final

from coati.config.rewards import RewardOptions
from coati.config.tasks import DEFAULT_TASK, naming_task
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.errors import UserError, brief
from coati.rewards.base import Reward, RewardContext, RewardError, Score
from coati.rewards.build import time_limit
from coati.rewards.judge_client import JudgeClient, Transcript, Verdict
from coati.rewards.remote import parse_url
from coati.rewards.waiting import Waiter
from coati.seeding import derive
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

USUAL_RUBRIC = "How well does the reply serve the prompt? It should be correct, complete and to the point."
USAGE = ("calls", "prompt_tokens", "completion_tokens")
CONCURRENCY = 8
MOST_FAILED_IN_A_ROW = 16  # groups
MOST_FAILED_IN_WHOLE_BATCHES = 3  # a task may have a single group in a batch, and one bad group should stop nothing


@final
class Judge(Reward):
    """A model behind an OpenAI-compatible `url`, which scores replies from 0 to 1. Its key is COATI_JUDGE_KEY.

    `rubric` is a file, or the text itself. A `concurrency` or `temperature` that is left out is the run's.
    """

    def __init__(
        self,
        url: str,
        model: str,
        rubric: str | os.PathLike[str] | None = None,
        *,
        concurrency: int | None = None,
        temperature: float | None = None,
    ) -> None:
        parse_url(url, "--judge_url")
        self.options = RewardOptions(
            judge_url=url, judge_model=model, judge_concurrency=concurrency, judge_temperature=temperature
        )
        if model is None:
            raise UserError("--judge_url needs --judge_model, the name by which that server knows the judge.")
        self.rubric = USUAL_RUBRIC if rubric is None else _rubric_text(rubric)
        self.__name__ = f"judge {model}"  # in run.json

    @staticmethod
    def named_by(config: RewardOptions) -> list["Judge"]:
        """The judge of --judge_url, if there is one."""
        if config.judge_url is None:
            return []
        rubric = None if config.judge_rubric is None else Path(config.judge_rubric)
        return [Judge(config.judge_url, config.judge_model, rubric)]  # type: ignore[arg-type]

    def __call__(self, trajectories: Sequence[Trajectory]) -> list[float | None]:
        """Score outside a run. Neighbours that have the same prompt form a group."""
        groups = [list(group) for _, group in groupby(trajectories, lambda trajectory: trajectory.source.seen)]
        context = RewardContext(World())
        with context.resources:
            scores = JudgeReward(self, self.options, context).score_groups(groups, seed=0)
        return [score for of_group in scores for score in of_group]


class JudgeReward(Reward):
    """A `Judge` at work on one task of a run. The ranks share its limit, and each of them learns every verdict."""

    def __init__(
        self, judge: Judge, config: RewardOptions, context: RewardContext, name: str = "judge", task: str = DEFAULT_TASK
    ) -> None:
        """This refuses a judge that cannot be reached. It does not talk to other ranks."""
        self.rubric, self.context, self.name, self.task = judge.rubric, context, name, task
        world, options = context.world, judge.options
        limit = options.judge_concurrency or config.judge_concurrency or CONCURRENCY
        self.callers = min(world.size, limit)  # the first so many ranks make the calls
        share = asyncio.Semaphore(len(range(world.rank, limit, world.size)))
        slots = context.judge_slots.setdefault((str(options.judge_url), limit), share)
        temperature = config.judge_temperature if options.judge_temperature is None else options.judge_temperature
        request = {"model": options.judge_model} | ({} if temperature is None else {"temperature": temperature})
        url = parse_url(str(options.judge_url))
        self.client = JudgeClient(url, request, slots, time_limit(config), config.reward_retries)
        context.resources.callback(self.client.close)
        self.client.require_reachable()
        self.waiter = Waiter(world, self.client.label)
        self._early: dict[int, Future[Verdict]] = {}  # the calls that `start_group` has begun, by their groups' numbers
        self._failed_in_a_row = 0

    @property
    def starts_early(self) -> bool:
        return not self.context.defers_judges

    def start_group(self, group: Sequence[Trajectory]) -> None:
        if self.starts_early and self.context.world.rank < self.callers:
            number = group[0].index // self.context.group_size
            self._early[number] = self._start(list(map(Transcript.of, group)), number, self.context.seed)

    def start_scores(self, trajectories: Sequence[Trajectory]) -> Pending[list[Score]]:
        context, calls, self._early = self.context, self._early, {}
        if context.defers_judges:
            return lambda: [Score(0.0)] * len(trajectories)
        size, members, late = context.group_size, defaultdict[int, list[int]](list), defaultdict(list)
        # A group that has not been begun may be split over ranks, so all ranks get its replies.
        local = {one.index: None if one.index // size in calls else Transcript.of(one) for one in trajectories}
        transcripts = dict(context.world.pooled(list(local.items()))[0])
        for index in sorted(transcripts):
            members[index // size].append(index)
            if transcript := transcripts[index]:
                late[index // size].append(transcript)
        calls |= self._start_share(late, context.seed)

        def scores() -> list[Score]:
            verdicts = self._verdicts(calls)
            numbers = [trajectory.index // size for trajectory in trajectories]
            return [
                Score(self._record(trajectory, verdicts[number], members[number].index(trajectory.index)))
                for trajectory, number in zip(trajectories, numbers, strict=True)
            ]

        return scores

    def score_groups(self, groups: Sequence[Sequence[Trajectory]], seed: int | None) -> list[list[float]]:
        """Make a call for each group that has members. All ranks give the same. Without a seed, none is shuffled."""
        transcripts = {number: list(map(Transcript.of, group)) for number, group in enumerate(groups) if group}
        verdicts = self._verdicts(self._start_share(transcripts, seed))
        return [
            [self._record(trajectory, verdicts[number], member) for member, trajectory in enumerate(group)]
            for number, group in enumerate(groups)
        ]

    def _start(self, group: Sequence[Transcript], number: int, seed: int | None) -> Future[Verdict]:
        order = list(range(len(group)))
        if seed is not None:
            order.sort(key=partial(derive, seed, "judge", number))
        return self.client.start(self.rubric, group, order)

    def _start_share(self, groups: Mapping[int, Sequence[Transcript]], seed: int | None) -> dict[int, Future[Verdict]]:
        """Begin the calls that fall to this rank, among groups that all ranks hold."""
        rank = self.context.world.rank
        numbers = list(groups)[rank :: self.callers] if rank < self.callers else []
        return {number: self._start(groups[number], number, seed) for number in numbers}

    def _verdicts(self, calls: Mapping[int, Future[Verdict]]) -> dict[int, Verdict]:
        """Wait for this rank's calls, and give the verdicts of all ranks by their groups' numbers."""

        def results() -> list[tuple[int, Verdict]]:
            try:
                for call in wait(calls.values(), return_when=FIRST_EXCEPTION).done:
                    call.result()
                return [(number, call.result()) for number, call in calls.items()]
            finally:
                self.client.cancel()

        with naming_task(self.task):
            verdicts = dict(self.context.world.pooled(self.waiter.run(results))[0])
            self._count([verdicts[number] for number in sorted(verdicts)])
        return verdicts

    def _count(self, verdicts: Sequence[Verdict]) -> None:
        """Add to the metrics, and stop a run whose judge keeps failing."""
        failures = [verdict.failure for verdict in verdicts if verdict.failure]
        counts = {key: sum(verdict.usage[key] for verdict in verdicts) for key in USAGE}
        for prefix in [""] if self.task == DEFAULT_TASK else ["", f"task/{self.task}/"]:
            for key, count in (counts | {"failed_groups": len(failures)}).items():
                self.context.counts[f"{prefix}{self.name}/{key}"] += count
        most = MOST_FAILED_IN_WHOLE_BATCHES if len(failures) == len(verdicts) else MOST_FAILED_IN_A_ROW
        for verdict in verdicts:
            self._failed_in_a_row = self._failed_in_a_row + 1 if verdict.failure else 0
            if self._failed_in_a_row >= most:
                problem = f"{self._failed_in_a_row} groups in a row got no verdict from {self.client.label}"
                cure = "Take a more able --judge_model, or give it fewer or shorter replies"
                self._failed_in_a_row = 0
                raise RewardError.on_every_rank(f"{problem}: {verdict.failure}. {cure}.")
        if failures:
            share = f"{len(failures)} of {len(verdicts)} groups"
            log.warning("Left out %s, which got no verdict from %s: %s.", share, self.client.label, failures[0])

    def _record(self, trajectory: Trajectory, verdict: Verdict, member: int) -> float:
        """Give the score of a group's member, and keep the judge's words for samples.jsonl."""
        if verdict.failure:
            trajectory.extras[f"{self.name}_failure"] = verdict.failure
            return math.nan
        trajectory.extras[f"{self.name}_reasons"] = verdict.reasons[member]
        trajectory.extras[f"{self.name}_place"] = verdict.places[member] + 1  # a reason may speak of "the second"
        return verdict.scores[member]


def log_usage(counts: Mapping[str, int]) -> None:
    """Say what the judges have cost, in a command that has no metrics."""
    for name in [key.removesuffix("/calls") for key in counts if re.fullmatch(r"\w+/calls", key)]:
        usage = (counts[f"{name}/{key}"] for key in USAGE)
        log.info("The %s took %d calls, read %d tokens and wrote %d.", name, *usage)


def _rubric_text(rubric: str | os.PathLike[str]) -> str:
    """A single word with a dot or a slash inside is taken for a file, so that a mistyped path is no rubric."""
    if not isinstance(rubric, str | os.PathLike):
        raise UserError(f"A judge's rubric must be a file or a text, not {type(rubric).__name__}.")
    if isinstance(rubric, str) and not (os.path.isfile(rubric) or re.fullmatch(r"\S*[./]\w+", rubric)):
        text = rubric
    else:
        try:
            text = Path(rubric).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", None) or brief(error)
            raise UserError(f"--judge_rubric {rubric} cannot be read: {problem}. Give a UTF-8 text file.") from None
    if not text.strip():
        raise UserError("--judge_rubric is empty. Say in it what a good reply does, or leave it out.")
    return text.strip()
