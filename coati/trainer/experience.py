"""Generate replies and score them. Each rank does its part, and then every rank knows the whole."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from coati.batch import Row
from coati.data import Codec, EncodedPrompt
from coati.distributed import World
from coati.rewards import Completion, Reward
from coati.rollout import Reply, Rollout, Sampling
from coati.seeding import derive

# Rows and a temperature -> for each row, a number for each trained token.
TokenScorer = Callable[[Sequence[Row], float], list[Tensor]]


@dataclass(frozen=True)
class Sample:
    index: int  # into the prompts
    reply: Reply
    text: str
    reward: float
    reward_parts: dict[str, float]
    reference_log_probs: list[float]
    values: list[float]

    @property
    def kl(self) -> float:
        """An unbiased estimate of the whole reply's KL from the reference, in nats."""
        return math.fsum(self.reply.log_probs) - math.fsum(self.reference_log_probs)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.reward + sum(self.reply.log_probs) + sum(self.reference_log_probs) + sum(self.values))


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        # Each phase ends by reading its results, so the GPU has finished too.
        start = time.perf_counter()
        yield
        self.seconds[f"time/{phase}"] = time.perf_counter() - start


@dataclass(frozen=True)
class Collector:
    world: World
    codec: Codec
    rollout: Rollout
    sampling: Sampling
    reward: Reward
    reference: TokenScorer

    def collect(
        self,
        prompts: Sequence[EncodedPrompt],
        seed: int,
        critic: TokenScorer | None = None,
        watch: Stopwatch | None = None,
    ) -> list[Sample]:
        """One sample for each prompt, in their order, whatever the number of ranks."""
        watch = watch or Stopwatch()
        mine = self.world.share(range(len(prompts)), lambda index: len(prompts[index].tokens))
        with watch("generate"):
            seeds = [derive(seed, index) for index in mine]
            replies = self.rollout.generate([prompts[index].tokens for index in mine], seeds, self.sampling)
        with watch("score"):
            rows, completions = [], []
            for index, reply in zip(mine, replies, strict=True):
                prompt = prompts[index]
                rows.append(Row.reply(prompt.tokens, reply.tokens))
                completions.append(Completion(prompt, self.codec.reply_text(prompt.tokens, reply.tokens), reply.tokens))
            texts, scores = [completion.text for completion in completions], self.reward.scores(completions)
            rewards, parts = [score.total for score in scores], [score.parts for score in scores]
            reference = [row.tolist() for row in self.reference(rows, self.sampling.temperature)]
            values = [row.tolist() for row in critic(rows, 1.0)] if critic else [[] for _ in rows]
            samples = list(map(Sample, mine, replies, texts, rewards, parts, reference, values))
            return sorted((sample for part in self.world.gather(samples) for sample in part), key=lambda s: s.index)


def summarize(samples: Sequence[Sample]) -> dict[str, float]:
    sound = [sample for sample in samples if sample.is_finite]
    columns: dict[str, Sequence[float]] = {
        "reward": [sample.reward for sample in sound],
        "kl": [sample.kl for sample in sound],
        "entropy": [entropy for sample in sound for entropy in sample.reply.entropies],
        "response_length": [len(sample.reply.tokens) for sample in samples],
        "eos_rate": [sample.reply.ended for sample in samples],
    }
    for name in samples[0].reward_parts:
        columns[f"reward/{name}"] = [s.reward_parts[name] for s in sound if math.isfinite(s.reward_parts[name])]
    means = {key: fmean(values) if values else math.nan for key, values in columns.items()}
    return {**means, "non_finite_samples": len(samples) - len(sound)}
