"""Training an adapter in place of all weights."""

from dataclasses import dataclass

from coati.config.options import Options, option


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Options):
    lora_alpha: float | None = option(None, "LoRA's scale is this over the rank (default: twice the rank)", above=0)
