"""How much arithmetic an iteration needs, and what the device can do."""

import sys
import time
from collections.abc import Sequence

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from coati.models import Source


def iteration_flops(source: Source, prompts: Sequence[int], reply: float, lora: bool) -> float:
    """The matrix products that PPO cannot do without, for prompts of these lengths. Recomputing does not count."""
    model, config = source.empty_model(), source.config.get_text_config()
    layers = [part for part in model.base_model.modules() if isinstance(part, nn.Linear | Conv1D)]
    lengths = [prompt + reply for prompt in prompts]
    body = 2 * sum(layer.weight.numel() for layer in layers) * sum(lengths)
    attention = 2 * config.num_hidden_layers * config.hidden_size * sum(length**2 for length in lengths)
    head = 2 * model.get_output_embeddings().weight.numel() * reply * len(prompts)
    trained = 2 if lora else 3  # forward, and the gradients of inputs and weights
    # Generating, the reference and the reward model, then the actor's and the critic's update.
    return body * (3 + 2 * trained) + attention * (3 + 2 * 3) + head * (2 + trained)


def peak_flops(device: torch.device, dtype: torch.dtype, seconds: float = 1.0) -> float:
    """The best rate of square matrix products, which grow for as long as they are quick."""
    best, size, deadline = 0.0, 256, time.perf_counter() + seconds
    while not best or time.perf_counter() < deadline:
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        matrix[0, 0].item()  # waits for a GPU
        start = time.perf_counter()
        for _ in range(3):
            product = nn.functional.linear(matrix, matrix)
        product[0, 0].item()
        took = time.perf_counter() - start
        best = max(best, 3 * 2 * size**3 / took)
        size *= 2 if took < seconds / 20 and size < 8192 else 1
    return best


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, or of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
