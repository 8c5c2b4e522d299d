"""Training an adapter in place of all weights."""

from dataclasses import dataclass

from coati.config.options import Options, option
from coati.errors import UserError


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Options):
    lora_alpha: float | None = option(None, "LoRA's scale is this over the rank (default: twice the rank)", above=0)
    lora_targets: tuple[str, ...] = option(
        (), "the layers that get LoRA, such as q_proj v_proj (default: the blocks' linear layers, but no routers)"
    )
    continue_adapter: bool = option(False, "train the adapter at --pretrain further, instead of merging it first")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_targets and self.continue_adapter:
            raise UserError("--continue_adapter keeps the adapter's own layers. Leave --lora_targets out.")
        if self.lora_targets and not getattr(self, "lora_rank", 0):
            raise UserError("--lora_targets needs --lora_rank. Add that, or leave both out to train all weights.")
