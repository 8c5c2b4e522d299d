"""Holding weights in fewer bits."""

from dataclasses import dataclass

from coati.config.options import Options, option

WIDTHS = ("8bit", "4bit")


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions(Options):
    quantize: str | None = option(
        None, "hold the model's frozen weights in fewer bits; to train, QLoRA", choices=WIDTHS
    )
