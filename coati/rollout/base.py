from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from coati.config.sampling import SamplingConfig
from coati.data import Codec
from coati.distributed.workers import Pending

Watch = Callable[[Tensor], None]  # is shown each step's tokens [B]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_tokens: frozenset[int]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0

    @staticmethod
    def of(config: SamplingConfig, codec: Codec, max_new_tokens: int) -> "Sampling":
        return Sampling(max_new_tokens, codec.stop_tokens, config.temperature, config.top_k, config.top_p)


@dataclass(frozen=True)
class Reply:
    """At least one token. Log-probs and entropies are after temperature, and before top-k or top-p."""

    tokens: list[int]
    log_probs: list[float]
    entropies: list[float]
    ended: bool  # by a stop token, which is then the last of `tokens`

    @staticmethod
    def without_entropies(tokens: list[int], log_probs: list[float], sampling: Sampling) -> "Reply":
        """A sampled token's surprise is an unbiased estimate of the entropy, and stands in for it."""
        return Reply(tokens, log_probs, [-value for value in log_probs], tokens[-1] in sampling.stop_tokens)

    def cut(self, length: int) -> "Reply":
        if len(self.tokens) <= length:
            return self
        return Reply(self.tokens[:length], self.log_probs[:length], self.entropies[:length], ended=False)


class Rollout(ABC):
    has_exact_log_probs = True  # its log-probs are those that the next update starts from

    @abstractmethod
    def generate(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Reply]:
        """A reply depends on its prompt and its seed, and not on the rest of the batch."""

    def start(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> Pending[list[Reply]]:
        """`generate`, with the weights as they are now. Only a rollout in other processes returns before it is done."""
        replies = self.generate(prompts, seeds, sampling)
        return lambda: replies
