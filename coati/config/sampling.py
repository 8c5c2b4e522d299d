"""How replies are drawn."""

from dataclasses import dataclass

from coati.config.options import Options, option


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Options):
    max_new_tokens: int | None = option(None, "most tokens in a reply (default: what fits, up to 4096)", least=1)
    temperature: float = option(1.0, "divides the logits; in chat, 0 is greedy", least=0)
    top_k: int = option(0, "sample among the k likeliest tokens; 0 is all", least=0)
    top_p: float = option(1.0, "sample among the likeliest tokens that hold this much probability", above=0, most=1)
    stop: tuple[str, ...] = option((), "end a reply with the token that completes one of these strings")
