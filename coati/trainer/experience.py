"""Generate replies and score them. Each rank does its part, and then every rank knows the whole."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from statistics import StatisticsError, correlation, fmean
from typing import Any

from torch import Tensor

from coati.batch import Row
from coati.data import Codec, EncodedPrompt
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.rewards import Reward, Score, Trajectory
from coati.rollout import Reply, Rollout, Sampling
from coati.seeding import derive

# Rows and a temperature -> for each row, a number for each trained token.
TokenScorer = Callable[[Sequence[Row], float], Pending[list[Tensor]]]


@dataclass(frozen=True)
class Sample:
    index: int  # into the episode's prompts
    row: Row
    reply: Reply
    prompt: str | list[dict[str, str]]
    text: str
    score: Score
    reference_log_probs: list[float]
    sampled_log_probs: list[float] | None = None  # another sampler's; the reply then has the trainer's own

    @property
    def log_gaps(self) -> list[float]:
        """For each token, the trainer's log-prob less that of the sampler."""
        return [
            a - b for a, b in zip(self.reply.log_probs, self.sampled_log_probs or self.reply.log_probs, strict=True)
        ]

    @property
    def kl(self) -> float:
        """An unbiased estimate of the whole reply's KL from the reference, in nats."""
        return math.fsum(self.reply.log_probs) - math.fsum(self.reference_log_probs)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.score.total + sum(self.log_gaps) + sum(self.reference_log_probs))

    def shown(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "completion": self.text, "reward": self.score.total}


@dataclass(frozen=True)
class Collector:
    world: World
    codec: Codec
    rollout: Rollout
    sampling: Sampling
    reward: Reward | None  # None: the user's own loop brings the rewards
    reference: TokenScorer
    policy: TokenScorer  # is asked only if the rollout is not the trainer's own

    def collect(self, prompts: Sequence[EncodedPrompt], seed: int) -> list[Sample]:
        """One sample for each prompt, in their order, whatever the number of ranks."""
        return self.judge(prompts, self.start(prompts, seed, 1)(), 1)

    def start(self, prompts: Sequence[EncodedPrompt], seed: int, group_size: int) -> Pending[list[Reply]]:
        """Every prompt's reply, on every rank."""
        mine = self._mine(prompts, group_size)
        own = self.rollout.start([prompts[i].tokens for i in mine], [derive(seed, i) for i in mine], self.sampling)

        @cache
        def replies() -> list[Reply]:
            found = dict(pair for part in self.world.gather(list(zip(mine, own(), strict=True))) for pair in part)
            return [found[index] for index in range(len(prompts))]

        return replies

    def judge(self, prompts: Sequence[EncodedPrompt], replies: list[Reply], group_size: int) -> list[Sample]:
        assert self.reward is not None
        mine = self._mine(prompts, group_size)
        completions = [self.completion(prompts[index], replies[index].tokens) for index in mine]
        return self.samples(mine, completions, [replies[i] for i in mine], self.reward.start_scores(completions))

    def completion(self, prompt: EncodedPrompt, reply: list[int]) -> Trajectory:
        text, message = self.codec.reply_text(prompt.tokens, reply), self.codec.reply_message(prompt.tokens, reply)
        return Trajectory(prompt, [Row.reply(prompt.tokens, reply)], text, [message])

    def samples(
        self, indices: Sequence[int], completions: list[Trajectory], replies: list[Reply], scores: Pending[list[Score]]
    ) -> list[Sample]:
        """This rank's replies -> the samples of all ranks. Models on other workers score at the same time."""
        rows = [Row.reply(completion.source.tokens, completion.completion_ids) for completion in completions]
        reference = self.reference(rows, self.sampling.temperature)
        exact = [] if self.rollout.has_exact_log_probs else self.policy(rows, self.sampling.temperature)()
        prompts, texts = [c.source.prompt.original for c in completions], [c.text for c in completions]
        own = list(map(Sample, indices, rows, replies, prompts, texts, scores(), (r.tolist() for r in reference())))
        for number, (sample, log_probs) in enumerate(zip(own, exact, strict=False)):
            reply = replace(sample.reply, log_probs=log_probs.tolist())
            own[number] = replace(sample, reply=reply, sampled_log_probs=sample.reply.log_probs)
        return sorted((sample for part in self.world.gather(own) for sample in part), key=lambda s: s.index)

    def _mine(self, prompts: Sequence[EncodedPrompt], group_size: int) -> list[int]:
        """A group stays on one rank, which then reads its prompt once, unless that would leave the ranks uneven."""
        size = math.gcd(group_size, len(prompts) // self.world.size)
        starts = self.world.share(range(0, len(prompts), size), lambda index: len(prompts[index].tokens))
        return [start + offset for start in starts for offset in range(size)]


def summarize(samples: Sequence[Sample]) -> dict[str, float]:
    sound = [sample for sample in samples if sample.is_finite]
    rewards = [sample.score.total for sample in sound]
    columns: dict[str, Sequence[float]] = {
        "reward": rewards,
        "kl": [sample.kl for sample in sound],
        "entropy": [entropy for sample in sound for entropy in sample.reply.entropies],
        "response_length": [len(sample.reply.tokens) for sample in samples],
        "eos_rate": [sample.reply.ended for sample in samples],
    }
    if samples[0].sampled_log_probs is not None:
        columns["rollout_gap"] = [abs(gap) for sample in sound for gap in sample.log_gaps]
    for name in samples[0].score.parts:
        columns[f"reward/{name}"] = [part for sample in sound if math.isfinite(part := sample.score.parts[name])]
    metrics = {key: fmean(values) if values else math.nan for key, values in columns.items()}
    with suppress(StatisticsError):  # it is undefined where either is constant
        metrics["reward_length_correlation"] = correlation(rewards, [len(sample.reply.tokens) for sample in sound])
    return {**metrics, "non_finite_samples": len(samples) - len(sound)}
