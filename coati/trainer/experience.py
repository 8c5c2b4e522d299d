"""Generate replies and score them. Each rank does its part, and then every rank knows the whole."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import StatisticsError, correlation, fmean
from typing import Any

from torch import Tensor

from coati.batch import Row
from coati.data import Codec, EncodedPrompt
from coati.distributed import World
from coati.rewards import Completion, Reward, Score
from coati.rollout import Reply, Rollout, Sampling
from coati.seeding import derive
from coati.trainer.stages import Stopwatch

# Rows and a temperature -> for each row, a number for each trained token.
TokenScorer = Callable[[Sequence[Row], float], list[Tensor]]


@dataclass(frozen=True)
class Sample:
    index: int  # into the episode's prompts
    row: Row
    reply: Reply
    prompt: str | list[dict[str, str]]
    text: str
    score: Score
    reference_log_probs: list[float]

    @property
    def kl(self) -> float:
        """An unbiased estimate of the whole reply's KL from the reference, in nats."""
        return math.fsum(self.reply.log_probs) - math.fsum(self.reference_log_probs)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.score.total + sum(self.reply.log_probs) + sum(self.reference_log_probs))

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

    def collect(
        self, prompts: Sequence[EncodedPrompt], seed: int, watch: Stopwatch | None = None, group_size: int = 1
    ) -> list[Sample]:
        """One sample for each prompt, in their order, whatever the number of ranks."""
        watch = watch or Stopwatch()
        mine = self._mine(prompts, group_size)
        with watch("generate"):
            seeds = [derive(seed, index) for index in mine]
            replies = self.rollout.generate([prompts[index].tokens for index in mine], seeds, self.sampling)
        with watch("score"):
            completions = [self.completion(prompts[i], reply.tokens) for i, reply in zip(mine, replies, strict=True)]
            return self.samples(mine, completions, replies, self.scores(completions))

    def completion(self, prompt: EncodedPrompt, reply: list[int]) -> Completion:
        return Completion(prompt, self.codec.reply_text(prompt.tokens, reply), reply)

    def scores(self, completions: Sequence[Completion]) -> list[Score]:
        assert self.reward is not None
        return self.reward.scores(completions)

    def samples(
        self, indices: Sequence[int], completions: list[Completion], replies: list[Reply], scores: list[Score]
    ) -> list[Sample]:
        """This rank's scored replies -> the samples of all ranks."""
        rows = [Row.reply(completion.source.tokens, completion.tokens) for completion in completions]
        reference = [row.tolist() for row in self.reference(rows, self.sampling.temperature)]
        prompts, texts = [c.source.prompt.original for c in completions], [c.text for c in completions]
        own = list(map(Sample, indices, rows, replies, prompts, texts, scores, reference))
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
    for name in samples[0].score.parts:
        columns[f"reward/{name}"] = [part for sample in sound if math.isfinite(part := sample.score.parts[name])]
    metrics = {key: fmean(values) if values else math.nan for key, values in columns.items()}
    with suppress(StatisticsError):  # it is undefined where either is constant
        metrics["reward_length_correlation"] = correlation(rewards, [len(sample.reply.tokens) for sample in sound])
    return {**metrics, "non_finite_samples": len(samples) - len(sound)}
