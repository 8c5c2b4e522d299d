"""Which of a model's weights are trained, and how."""

from dataclasses import dataclass

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel

from coati.config import TrainConfig
from coati.errors import UserError
from coati.models.lora import add_lora
from coati.models.patches import checkpoint_blocks
from coati.models.source import Source
from coati.seeding import seeded


@dataclass(frozen=True)
class Tuning:
    lora_rank: int = 0
    lora_alpha: float | None = None
    grad_checkpoint: bool = False
    lora: LoraConfig | None = None  # the user's own, in place of the rank and alpha

    @staticmethod
    def of(config: TrainConfig, lora: LoraConfig | None = None) -> "Tuning":
        return Tuning(config.lora_rank, config.lora_alpha, config.grad_checkpoint, lora)

    def adapts(self, source: Source) -> bool:
        """Whether only an adapter is trained."""
        return bool(self.lora_rank or self.lora)

    def base_is_reference(self, source: Source) -> bool:
        """Whether switching the adapter off gives the model that the run starts from, so that no copy is needed."""
        return self.adapts(source)

    def apply(self, model: PreTrainedModel, source: Source, role: str, task: str | None, heads: list[str]) -> nn.Module:
        """`model`, ready to train. `role` seeds the adapter, and `heads` are trained beside it."""
        tuned = model
        if rank := self.lora_rank:
            with seeded(source.seed, "lora", role):
                tuned = add_lora(model, source.family.lora_targets, rank, self.lora_alpha or 2 * rank, task, heads)
        if self.grad_checkpoint:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"{source.label} does not support --grad_checkpoint. Leave it out.")
            checkpoint_blocks(model)
        return tuned
