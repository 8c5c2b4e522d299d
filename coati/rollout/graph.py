"""Replay a decoding step as a CUDA graph, so that a token costs one launch instead of hundreds."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coati.errors import brief
from coati.rollout.sampler import Draw

log = logging.getLogger(__name__)


class StepInputs(NamedTuple):
    """The inputs of one decoding step for B rows. A row of all zeros is padding."""

    tokens: Tensor  # [B]: each row's newest token
    positions: Tensor  # [B]: the positions of those tokens
    shifts: Tensor  # [B]: what rotary embeddings add to those, after an image with positions in three dimensions
    seeds: Tensor  # [B]
    slots: Tensor  # [B]: where a hybrid model keeps each row's recurrent states
    table: Tensor  # [B, width]: each row's blocks


Step = Callable[[StepInputs], Draw]


class Graphs:
    """It records a graph for each shape of a step's inputs. If one fails its check, steps run without graphs."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.recorded: dict[Hashable, Step] = {}
        self.checked: dict[Hashable, Step] = {}  # what the present decoder runs for each shape
        self.constants: Hashable = None
        self.pool: Any = None  # graphs never run side by side, so they share their memory

    def begin(self, constants: Hashable) -> None:
        """Prepare for a new decoder. Graphs are kept and checked again, unless `constants` such as addresses differ."""
        if constants != self.constants:
            self.clear()
        self.constants, self.checked = constants, {}

    def clear(self) -> None:
        self.recorded, self.checked, self.pool = {}, {}, None

    def run(
        self, step: Step, inputs: StepInputs, restored: Callable[[Tensor], AbstractContextManager[Any]] = nullcontext
    ) -> Draw:
        """Return `step(inputs)`, from a graph if possible. `restored` must undo what a trial does to the slots."""
        shape = inputs.table.shape
        if self.enabled and shape not in self.checked:
            try:
                replay = self.recorded.get(shape) or self._prepare(step, inputs)
                draws = []
                for trial in (replay, step):  # in this order, so that the graph must store the token
                    with restored(inputs.slots):
                        draws.append(trial(inputs))
                _assert_alike(*draws)
                self.recorded[shape] = self.checked[shape] = replay
            except torch.OutOfMemoryError:  # the next decoder tries again
                self.clear()
                self.checked[shape] = step
            except (RuntimeError, AssertionError) as error:
                log.warning("The CUDA graph failed its check (%s); decoding without one.", brief(error))
                self.clear()
                self.enabled = False
        return self.checked.get(shape, step)(inputs)

    def _prepare(self, step: Step, like: StepInputs) -> Step:
        """Record the step on rows of padding, so that the check on real rows shows whether it reads its inputs."""
        fixed = StepInputs(*map(torch.zeros_like, like))
        with _no_autocast_cache():
            replay = self._record(partial(step, fixed))

        def run(inputs: StepInputs) -> Draw:
            for slot, value in zip(fixed, inputs, strict=True):
                slot.copy_(value)
            return Draw(*(part.clone() for part in replay()))

        return run

    def _record(self, step: Callable[[], Draw]) -> Callable[[], Draw]:
        graph, self.pool = torch.cuda.CUDAGraph(), self.pool or torch.cuda.graph_pool_handle()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                step()  # kernels are built and checked, and workspaces set up, on first use, which a capture forbids
                with _no_waiting():  # a capture that fails can leave the stream and the allocator in capture mode
                    step()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        # thread_local: NCCL's watchdog thread may query its events meanwhile.
        with torch.cuda.graph(graph, self.pool, self._stream, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Draw:
            graph.replay()
            return output

        return replay

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()


def _assert_alike(got: Draw, wanted: Draw) -> None:
    """Compare two draws. A few tokens may differ, because kernels that add in no fixed order can tip a near tie."""
    same = got.tokens == wanted.tokens
    if int((~same).sum()) > len(same) // 16:
        raise AssertionError("it drew other tokens")
    torch.testing.assert_close(got.log_probs[same], wanted.log_probs[same], atol=0.05, rtol=0.01, equal_nan=True)
    torch.testing.assert_close(got.entropies, wanted.entropies, atol=0.02, rtol=0.02, equal_nan=True)


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Make an operation that waits for the GPU, as dynamic rotary embeddings do, raise an error."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_autocast_cache() -> Iterator[None]:
    """Turn off autocast's cache, or a graph would go on reading a cached weight after autocast has freed it."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
