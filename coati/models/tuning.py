"""Which of a model's weights are trained, and how."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from peft import LoraConfig, PeftModel
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from coati.config import TrainConfig
from coati.errors import UserError
from coati.migration import rules_of
from coati.models.lora import adapt, check_new, check_trainable, checked_targets, leaves_base_alone, without_routers
from coati.models.source import Source, explained
from coati.seeding import seeded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    lora_rank: int = 0
    lora_alpha: float | None = None
    grad_checkpoint: bool = False
    lora: LoraConfig | None = None  # the user's own, in place of the rank, alpha and targets
    lora_targets: tuple[str, ...] = ()
    continue_adapter: bool = False
    spares_routers: bool = True  # whether the family's default targets leave out the routers of experts
    train_vision: bool = False

    def __post_init__(self) -> None:
        if self.lora is not None:
            check_new(self.lora)

    @staticmethod
    def of(config: TrainConfig, lora: LoraConfig | None = None) -> "Tuning":
        return Tuning(
            config.lora_rank,
            config.lora_alpha,
            config.grad_checkpoint,
            lora,
            config.lora_targets,
            config.continue_adapter,
            rules_of(config).spares_routers,
            config.train_vision,
        )

    def continues(self, source: Source) -> bool:
        """Whether the adapter that `source` brings is trained further. That of a loaded model always is."""
        return source.adapter is not None and (self.continue_adapter or source.adapter.stored is None)

    def adapts(self, source: Source) -> bool:
        """Whether only an adapter is trained."""
        return bool(self.lora_rank or self.lora) or self.continues(source)

    def base_is_reference(self, source: Source) -> bool:
        """Whether switching the adapter off gives the model that the run starts from, so that no copy is needed."""
        if self.continues(source):
            return False
        if self.lora is not None:
            return leaves_base_alone(self.lora)
        return self.lora_rank > 0 and not source.has_new_tokens

    def load(self, source: Source) -> PreTrainedModel:
        """The model to give to `apply`, for an actor or a reward model."""
        if self.continue_adapter and source.adapter is None:
            raise UserError(f"--continue_adapter needs an adapter, but {source.label} is a whole model. Leave it out.")
        return source.load(merged=not self.continues(source))

    def apply(self, model: PreTrainedModel, source: Source, role: str, task: str | None, heads: list[str]) -> nn.Module:
        """`model` with its adapter, if it gets one. `role` seeds the adapter, and `heads` are trained beside it.

        A critic, which has no `task`, starts from the merged model, and so always gets a new adapter.
        """
        if not self.adapts(source):
            return model
        with seeded(source.seed, "lora", role):
            if self.continues(source) and task is not None:
                tuned = self._continued(model, source, task, heads)
            else:
                tuned = adapt(model, self.lora or self._new_config(model, source, task), task, heads)
        check_trainable(tuned)
        _patch_new_modules(tuned)
        if source.has_new_tokens and not any(w.requires_grad for w in model.get_input_embeddings().parameters()):
            cure = "Name them in the modules_to_save of a new LoraConfig"
            log.warning("The embeddings of the tokens that were added to %s are not trained. %s.", source.label, cure)
        return tuned

    def _continued(self, model: PreTrainedModel, source: Source, task: str, heads: list[str]) -> PeftModel:
        assert source.adapter is not None
        brought = source.adapter.config
        if self.lora is not None:
            raise UserError(f"{source.label} has an adapter already. Leave lora out, or call merge_and_unload() first.")
        for flag, asked, setting in (
            ("--lora_rank", self.lora_rank, "r"),
            ("--lora_alpha", self.lora_alpha, "lora_alpha"),
        ):
            if asked and asked != (kept := getattr(brought, setting, None)):
                raise UserError(f"{flag} is {asked}, but the adapter of {source.label} has {kept}. Leave {flag} out.")
        with explained(source.label):
            return source.adapter.attach(model, source.label, task, heads)

    def _new_config(self, model: PreTrainedModel, source: Source, task: str | None) -> LoraConfig:
        rank = self.lora_rank or getattr(source.adapter and source.adapter.config, "r", 8)
        targets: Sequence[str] | str = source.family.lora_targets
        if self.lora_targets and task is not None:
            targets = checked_targets(model, self.lora_targets)
        elif self.lora_targets:  # a critic has no head to adapt, and may be of another family
            with suppress(UserError):
                targets = checked_targets(model, self.lora_targets)
        elif self.spares_routers:
            targets = without_routers(model, targets)
        names = targets if isinstance(targets, str) else list(targets)
        config = LoraConfig(r=rank, lora_alpha=self.lora_alpha or 2 * rank, target_modules=names)
        if source.has_new_tokens:  # or the model could neither tell them apart nor write them
            embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
            config.modules_to_save = [name for name, layer in model.named_modules() if layer in (embeddings, head)]
            config.ensure_weight_tying = head is not None and head.weight is embeddings.weight
        return config


def _patch_new_modules(tuned: PeftModel) -> None:
    """Do to peft's modules what was done to the model's."""
    for module in tuned.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(module, ModulesToSaveWrapper):  # the copy of a tied head is a plain linear layer
            module.modules_to_save[tuned.active_adapter].__class__ = type(module.original_module)
