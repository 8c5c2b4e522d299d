"""How much arithmetic an iteration needs, and what the device can do."""

import sys
import time

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from coati.tools.bench.agent import RESULT_TOKENS
from coati.tools.bench.task import Task


def iteration_flops(task: Task, reply: float, lora: bool) -> float:
    """The matrix products that an iteration cannot do without. A shared prompt counts once, and recomputing never."""
    workload, model, config = task.workload, task.source.empty_model(), task.source.config.get_text_config()
    results = (workload.turns - 1) * RESULT_TOKENS
    tokens = squares = written = 0.0
    for prompt, answers in task.items:
        replies: list[float] = [len(answer) + 1 for answer in answers]
        replies = replies or [reply] * workload.group_size
        tokens += len(prompt) + sum(reply + results for reply in replies)
        squares += len(prompt) ** 2 + sum((len(prompt) + reply + results) ** 2 - len(prompt) ** 2 for reply in replies)
        written += sum(replies)
    layers = [part for part in model.base_model.modules() if isinstance(part, nn.Linear | Conv1D)]
    body = 2 * sum(layer.weight.numel() for layer in layers) * tokens
    attention = 2 * config.num_hidden_layers * config.hidden_size * squares
    head = 2 * model.get_output_embeddings().weight.numel() * written
    trained = 2 if lora else 3  # forward, and the gradients of inputs and weights
    if workload.is_supervised:
        return ((body + head) * trained + attention * 3) / (workload.iterations + 1)
    if workload.command == "grpo":  # generating, and the update
        return (body + head) * (1 + trained) + attention * (1 + 3)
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
