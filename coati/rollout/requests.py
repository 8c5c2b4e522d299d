"""What a rollout is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from coati.config.sampling import SamplingConfig
from coati.data import Codec


class StopStrings:
    """Strings that end a reply. They are looked for in its text, special tokens included, and never in the prompt."""

    def __init__(self, strings: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> None:
        self.strings, self.tokenizer = strings, tokenizer
        self.most_tokens = max(len(string.encode()) for string in strings)  # a token has at least one byte
        # Some tokenizers drop the first space of a text, so tokens are decoded behind this prefix.
        self.prefix: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self.prefix_length = len(self._decode(self.prefix))

    def are_completed(self, tokens: Sequence[int], end: int) -> bool:
        """Say whether `tokens[:end]` holds a stop string, given that `tokens[:end - 1]` holds none."""
        for count in range(self.most_tokens, self.most_tokens + 4):
            text = self._decode([*self.prefix, *tokens[max(0, end - count) : end]])[self.prefix_length :]
            if not text.startswith("\ufffd"):  # starting inside a character can garble all the bytes after it
                break
        return any(string in text for string in self.strings)

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)


@dataclass(frozen=True)
class Request:
    """A prompt that wants one reply. In a dialogue, each turn is a request."""

    prompt: list[int]  # the whole context, earlier turns included
    seed: int  # each turn needs a new one, or turns would share their noise
    max_new_tokens: int
    stop_strings: StopStrings | None = None  # they apply as well as those of the `Sampling`

    def __post_init__(self) -> None:
        if not self.prompt or self.max_new_tokens < 1:
            raise ValueError("A request needs a prompt of at least one token, and room for at least one more.")


@dataclass(frozen=True)
class Sampling:
    """The settings that all requests in a batch share: how tokens are drawn, and where replies stop."""

    max_new_tokens: int  # for bare prompts; a `Request` has its own limit
    stop_tokens: frozenset[int]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    stop_strings: StopStrings | None = None
    max_seq_len: int | None = None  # for a bare prompt and its reply together

    @staticmethod
    def of(config: SamplingConfig, codec: Codec, max_new_tokens: int, max_seq_len: int | None = None) -> "Sampling":
        strings = StopStrings(config.stop, codec.tokenizer) if config.stop else None
        drawing = config.temperature, config.top_k, config.top_p
        return Sampling(max_new_tokens, codec.stop_tokens, *drawing, strings, max_seq_len)

    def limit(self, prompt: list[int]) -> int:
        """Return the most tokens that a reply to `prompt` may have."""
        if self.max_seq_len is None:
            return self.max_new_tokens
        return min(self.max_new_tokens, self.max_seq_len - len(prompt))

    def requests(self, prompts: Sequence[list[int]], seeds: Sequence[int]) -> list[Request]:
        """Make a request of each prompt and its seed, with as many new tokens as the limits allow."""
        return [Request(prompt, seed, self.limit(prompt)) for prompt, seed in zip(prompts, seeds, strict=True)]

    def stops_at(self, tokens: Sequence[int], end: int, more_strings: StopStrings | None = None) -> bool:
        """Say whether a reply that has not stopped earlier stops with `tokens[end - 1]`."""
        if tokens[end - 1] in self.stop_tokens:
            return True
        return any(strings.are_completed(tokens, end) for strings in (self.stop_strings, more_strings) if strings)


@dataclass(frozen=True)
class Reply:
    """The tokens that were drawn for a request, of which there is at least one.

    Each has a log-prob and an entropy. These are taken after the temperature, and before top-k or top-p.
    """

    tokens: list[int]
    log_probs: list[float]
    entropies: list[float]
    ended: bool  # its last token is a stop token or completes a stop string; otherwise it was cut off

    @staticmethod
    def without_entropies(
        tokens: list[int], log_probs: list[float], sampling: Sampling, more_strings: StopStrings | None = None
    ) -> "Reply":
        """Make a reply from the output of an engine that knows neither entropies nor stop strings.

        Tokens after the first stop are removed. Minus the log-prob is an unbiased estimate of the entropy.
        """
        stops = (end for end in range(1, len(tokens) + 1) if sampling.stops_at(tokens, end, more_strings))
        end = next(stops, None)
        return Reply(tokens[:end], log_probs[:end], [-value for value in log_probs[:end]], ended=end is not None)

    def cut(self, length: int) -> "Reply":
        if len(self.tokens) <= length:
            return self
        return Reply(self.tokens[:length], self.log_probs[:length], self.entropies[:length], ended=False)
