"""What every rollout takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from coati.config.sampling import SamplingConfig
from coati.data import Codec
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.rollout.stops import StopStrings


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_tokens: frozenset[int]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    stop_strings: StopStrings | None = None
    max_seq_len: int | None = None  # for a prompt and its reply together

    @staticmethod
    def of(config: SamplingConfig, codec: Codec, max_new_tokens: int, max_seq_len: int | None = None) -> "Sampling":
        strings = StopStrings(config.stop, codec.tokenizer) if config.stop else None
        drawing = config.temperature, config.top_k, config.top_p
        return Sampling(max_new_tokens, codec.stop_tokens, *drawing, strings, max_seq_len)

    def limit(self, prompt: list[int]) -> int:
        """The most tokens in a reply to `prompt`."""
        if self.max_seq_len is None:
            return self.max_new_tokens
        return min(self.max_new_tokens, self.max_seq_len - len(prompt))

    def stops_at(self, tokens: Sequence[int], end: int) -> bool:
        """Whether a reply that has not stopped before stops with `tokens[end - 1]`."""
        if tokens[end - 1] in self.stop_tokens:
            return True
        return self.stop_strings is not None and self.stop_strings.are_completed(tokens, end)


@dataclass(frozen=True)
class Reply:
    """At least one token. Log-probs and entropies are after temperature, and before top-k or top-p."""

    tokens: list[int]
    log_probs: list[float]
    entropies: list[float]
    ended: bool  # its last token is a stop token, or completes a stop string

    @staticmethod
    def without_entropies(tokens: list[int], log_probs: list[float], sampling: Sampling) -> "Reply":
        """For an engine that knows neither entropies nor stop strings. What follows the first stop is cut off.

        A sampled token's surprise is an unbiased estimate of the entropy, and stands in for it.
        """
        end = next((end for end in range(1, len(tokens) + 1) if sampling.stops_at(tokens, end)), None)
        return Reply(tokens[:end], log_probs[:end], [-value for value in log_probs[:end]], ended=end is not None)

    def cut(self, length: int) -> "Reply":
        if len(self.tokens) <= length:
            return self
        return Reply(self.tokens[:length], self.log_probs[:length], self.entropies[:length], ended=False)


@dataclass(frozen=True)
class Request:
    """One turn of a row."""

    prompt: list[int]  # the whole context, earlier turns included
    seed: int  # a new one for each turn, or turns would share their noise
    max_new_tokens: int

    def __post_init__(self) -> None:
        if not self.prompt or self.max_new_tokens < 1:
            raise ValueError("A request needs a prompt of at least one token, and room for at least one more.")


# Is given a row's number and the reply that ended its turn, and must not wait. It returns None to end the row, or else
# work that it has started, whose result is the row's next turn or None.
Respond = Callable[[int, Reply], Pending[Request | None] | None]


class Rollout(ABC):
    has_exact_log_probs = True  # its log-probs are those that the next update starts from
    world = World()  # the ranks that must call `generate` together

    @abstractmethod
    def generate(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Reply]:
        """A reply depends on its prompt and its seed, and not on the rest of the batch."""

    def start(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> Pending[list[Reply]]:
        """`generate`, with the weights as they are now. Only a rollout in other processes returns before it is done."""
        replies = self.generate(prompts, seeds, sampling)
        return lambda: replies

    def interact(self, requests: Sequence[Request], sampling: Sampling, respond: Respond) -> None:
        """Play one row for each request, turn by turn, until `respond` has ended them all.

        Each turn gets the reply that `generate` gives to its prompt and seed, within the request's own limit.
        `respond`, and the work that it returns, are called on this thread, in an order that no clock decides.
        """
        turns = dict(enumerate(requests))
        while everyones := self.world.pooled([(len(each.prompt), each.max_new_tokens) for each in turns.values()])[0]:
            most_new, longest = max(limit for _, limit in everyones), max(map(sum, everyones))
            prompts, seeds = [each.prompt for each in turns.values()], [each.seed for each in turns.values()]
            replies = self.generate(prompts, seeds, replace(sampling, max_new_tokens=most_new, max_seq_len=longest))
            with self.world.sync_errors():
                ended = zip(turns.items(), replies, strict=True)
                started = {row: respond(row, reply.cut(request.max_new_tokens)) for (row, request), reply in ended}
                turns = {row: request for row, pending in started.items() if pending and (request := pending())}
