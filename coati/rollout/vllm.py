"""A generator that runs vLLM in a worker's process. vLLM gets and gives token ids, and never sees text."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from coati.deferred import load
from coati.distributed.janitor import scratch_folder
from coati.distributed.shared_memory import SharedMemory
from coati.distributed.world import World
from coati.errors import UserError
from coati.images import image_tokens
from coati.models import ActorNetwork
from coati.models.lora import merged_weights
from coati.models.towers import restore_towers
from coati.models.weight_files import as_in_files, save_model
from coati.rollout.remote import Generator
from coati.rollout.requests import Reply, Request, Sampling
from coati.strategies.spec import ModelSpec

DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork cannot start CUDA once this process has looked for a GPU
}


@dataclass(frozen=True)
class VllmOptions:
    dtype: torch.dtype
    context: int
    tensor_parallel: int
    memory_share: float
    sleeps: bool  # it frees the GPU while it is not generating, because the trainer uses the same one
    trust_remote_code: bool = False


class VllmGenerator(Generator):
    """A vLLM engine. New weights go into a twin of the actor in host memory, and from there through vLLM's loader.

    That loader knows every family's names, and which part each rank of a tensor-parallel engine takes. Adapters are
    merged on the way, a block at a time and on the GPU.
    """

    def __init__(self, model: ModelSpec, options: VllmOptions) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # this worker is already a process apart
        for name, value in DEFAULTS.items():
            os.environ.setdefault(name, value)
        import vllm

        twin = model.build()
        assert isinstance(twin, ActorNetwork)
        self.trained = {weight for weight in twin.parameters() if weight.requires_grad}
        restore_towers(twin.transformer)
        load((weight for weight in twin.parameters() if weight not in self.trained), "cpu", options.dtype)
        self.vllm, self.twin, self.dtype, self.sleeps = vllm, twin, options.dtype, options.sleeps
        self.device = World.alone().device
        self.resources = ExitStack()  # they end with this process, even if it is killed
        self.folder = self.resources.enter_context(scratch_folder("coati-vllm-"))
        self.memory = SharedMemory() if options.tensor_parallel > 1 else None  # else vLLM runs in this process
        self._write_starting_model()
        self.engine = vllm.LLM(
            str(self.folder),
            skip_tokenizer_init=True,
            language_model_only=True,  # a vision tower would need the tokenizer and the processor
            dtype=options.dtype,
            max_model_len=options.context,
            tensor_parallel_size=options.tensor_parallel,
            distributed_executor_backend="mp" if options.tensor_parallel > 1 else None,
            gpu_memory_utilization=options.memory_share,
            enable_sleep_mode=options.sleeps,
            enforce_eager=not torch.cuda.is_available(),  # compiling for a CPU takes minutes
            generation_config="vllm",  # the model's own generation config must not change the sampling
            logprobs_mode="processed_logprobs",  # after temperature
            trust_remote_code=options.trust_remote_code,
        )
        for file in self.folder.glob("*.safetensors*"):
            file.unlink()
        self.is_asleep = False
        self._sleep()

    def receive(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            self.twin.get_parameter(name).data = weight.clone()

    def commit(self) -> None:
        model = self.twin.transformer
        weights: Iterable[tuple[str, Tensor]]
        weights = as_in_files(model, merged_weights(model, self.device), self.device, self.dtype)
        if self.memory:
            [weights] = self.memory.buckets(weights, limit=math.inf)
        self._wake()
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if not self.engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept the cache of its old weights")
        for weight in self.trained:  # all of them are sent again before the next commit
            weight.data = weight.data.new_empty(0)
        torch.cuda.empty_cache()

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        if any(image_tokens(request.prompt) for request in requests):
            raise UserError("A prompt holds an image, but --rollout vllm reads only text. Use --rollout native.")
        settings: dict[str, object] = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
        }
        settings |= {"logprobs": 0, "detokenize": False, "ignore_eos": True}
        settings["logit_bias"] = dict.fromkeys(self.twin.placeholders, -math.inf) or None
        shared = partial(self.vllm.SamplingParams, stop_token_ids=sorted(sampling.stop_tokens), **settings)
        parameters = [shared(seed=request.seed, max_tokens=request.max_new_tokens) for request in requests]
        self._wake()
        prompts = [{"prompt_token_ids": request.prompt} for request in requests]
        outputs = self.engine.generate(prompts, parameters, use_tqdm=False) if requests else []
        self._sleep()  # even after no work, because new weights woke it
        return [_reply(output.outputs[0], request, sampling) for output, request in zip(outputs, requests, strict=True)]

    def _write_starting_model(self) -> None:
        """Save the model for vLLM to start from, because only then does it notice a missing weight."""
        model = self.twin.transformer
        model.generation_config = type(model.generation_config)()  # one with contradictions would not save
        # vLLM does not reload a tied head, and would go on with the old one.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        save_model(model, merged_weights(model, self.device), self.folder, self.dtype)
        torch.cuda.empty_cache()

    def _wake(self) -> None:
        if self.is_asleep:
            self.engine.wake_up()
            self.is_asleep = False

    def _sleep(self) -> None:
        if self.sleeps:
            self.engine.sleep(level=1)
            self.is_asleep = True


def _reply(output: Any, request: Request, sampling: Sampling) -> Reply:
    tokens = list(output.token_ids)
    log_probs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
    return Reply.without_entropies(tokens, log_probs, sampling, request.stop_strings)
