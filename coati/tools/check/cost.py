"""What a whole run would sample and ask of its judges, scaled up from a few samples."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from coati.assembly.resolve import episodes_of
from coati.config.rl import NUM_EPISODES
from coati.config.trials import CheckConfig
from coati.errors import written
from coati.rewards import RewardError
from coati.rewards.base import terms_of
from coati.rewards.judge import USAGE, JudgeReward
from coati.sampling import Task
from coati.sampling.order import PromptOrder
from coati.tools.check.findings import Finding
from coati.trajectory import Trajectory


class RunSize(NamedTuple):
    """How much of one task a whole run would sample, on one rank."""

    episodes: int
    groups: int
    group_size: int
    held_out: int  # samples, over all evaluations


def run_sizes(config: CheckConfig, tasks: Sequence[Task], task: Task) -> dict[str, RunSize]:
    """The size under GRPO, if --group_size fits an episode, and under PPO, which has no groups."""
    sizes, batches = {}, episodes_of(config, ranks=1)
    for algorithm, group_size in (("GRPO", config.group_size), ("PPO", 1)):
        if batches.samples % group_size == 0:
            order = PromptOrder(tasks, replace(batches, group_size=group_size), config.seed, config.max_epochs)
            episodes = min(filter(None, [config.num_episodes, order.episodes_needed()]), default=NUM_EPISODES)
            groups = order.shares.after(episodes)[tasks.index(task)]
            evaluations = config.eval_start + math.ceil(episodes / (config.eval_every or episodes))
            sizes[algorithm] = RunSize(episodes, groups, group_size, evaluations * len(task.data.held_out))
    return sizes


def costs(
    task: Task, samples: Sequence[Trajectory], config: CheckConfig, sizes: dict[str, RunSize], counts: Counter[str]
) -> Iterator[Finding]:
    """`samples` are intact, and `counts` has what the task's judges took to score them."""
    length = fmean(sample.length for sample in samples)
    for algorithm, (episodes, groups, group_size, held_out) in sizes.items():
        text = f"{episodes:,} episodes, {groups * group_size:,} samples and {held_out:,} held-out ones"
        yield f"{algorithm} samples", f"{text}, of about {(groups * group_size + held_out) * length:,.0f} tokens", ""
    if config.with_defaults().dynamic_sampling:
        yield "", f"--dynamic_sampling may take up to {1 + config.max_resamples} times as many", ""

    # Held-out prompts and PPO have one reply in a call, which costs more than its share of a group's call.
    singles = list({sample.index // config.group_size: [sample] for sample in samples}.values())
    for judge in (term for _, term, _ in terms_of(task.reward) if isinstance(term, JudgeReward)):
        judge.context.counts.clear()
        try:
            judge.score_groups(singles, seed=None)
        except RewardError as error:
            yield "single replies", f"it failed: {written(error)}", "PPO and held-out prompts would stop the run."
            continue
        of_single = [judge.context.counts[f"{judge.name}/{key}"] / len(singles) for key in USAGE]
        of_group = [counts[f"{judge.name}/{key}"] / len(singles) for key in USAGE]
        for algorithm, size in sizes.items():
            usages = zip(of_group if size.group_size > 1 else of_single, of_single, strict=True)
            calls, read, wrote = (size.groups * trained + size.held_out * single for trained, single in usages)
            tokens = f"about {read:,.0f} tokens in and {wrote:,.0f} out" if read else "its server reports no tokens"
            yield f"{algorithm} {judge.name}", f"{calls:,.0f} calls; {tokens}", ""
