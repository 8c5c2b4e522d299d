"""The plain route: transformers' `generate` runs the model and its cache, and coati's sampler picks the tokens."""

import inspect
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from coati.models import ActorNetwork
from coati.rollout.base import Reply, Sampling
from coati.rollout.sampler import Draw, Watch, sample


def tolerates_left_padding(actor: ActorNetwork) -> bool:
    """A model that takes no positions may count the padding, as recurrent ones do. ALiBi reads the mask."""
    return actor.family.packs is False or "position_ids" in inspect.signature(actor.transformer.forward).parameters


def decode_plainly(
    actor: ActorNetwork, prompts: Sequence[list[int]], seeds: Tensor, sampling: Sampling, watch: Watch | None = None
) -> list[Reply]:
    width = max(map(len, prompts))
    lengths = seeds.new_tensor([len(prompt) for prompt in prompts])
    tokens = seeds.new_tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width, device=seeds.device) >= width - lengths[:, None]
    draws: list[Draw] = []

    def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
        draws.append(sample(logits, seeds, lengths + len(draws), sampling))
        if watch:
            watch(draws[-1].tokens)
        return torch.full_like(logits, -math.inf).scatter_(1, draws[-1].tokens[:, None], 0.0)

    model = actor.transformer
    checkpoints_settings = model.generation_config  # its penalties and bans would bend the distribution
    model.generation_config = GenerationConfig(
        max_new_tokens=sampling.max_new_tokens, eos_token_id=sorted(sampling.stop_tokens) or None, pad_token_id=0
    )
    try:
        processors = LogitsProcessorList([force_our_draw])
        model.generate(
            tokens, attention_mask=mask.long(), logits_processor=processors, use_cache=True, synced_gpus=False
        )
    finally:
        model.generation_config = checkpoints_settings
    return Draw(*(torch.stack(parts, dim=1) for parts in zip(*draws, strict=True))).replies(sampling.stop_tokens)
