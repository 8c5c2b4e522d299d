"""Holding weights in fewer bits."""

from dataclasses import dataclass

from coati.config.options import Options, option
from coati.errors import UserError

WIDTHS = ("8bit", "4bit")


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions(Options):
    quantize: str | None = option(
        None, "hold the model's frozen weights in fewer bits; to train, QLoRA", choices=WIDTHS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and getattr(self, "lora_rank", None) == 0:
            other = ", or use --rm_quantize for the reward model alone" * hasattr(self, "rm_quantize")
            raise UserError(f"--quantize {self.quantize} weights cannot be trained. Add --lora_rank for QLoRA{other}.")
