"""Replay a decoding step as a CUDA graph, so that a token costs one launch instead of hundreds."""

import logging
from collections.abc import Callable

import torch

from coati.errors import brief
from coati.rollout.sampler import Draw

log = logging.getLogger(__name__)

Step = Callable[[], Draw]


class Graphs:
    """Captures steps for as long as captures succeed and agree with the plain step."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def capture(self, step: Step) -> Step:
        """`step` must read its inputs from fixed tensors, and give the same result when run twice on them."""
        if not self.enabled:
            return step
        try:
            expected = step()
            replay = _record(step)
            torch.testing.assert_close(replay().entropies, expected.entropies, atol=0.02, rtol=0.02, equal_nan=True)
        except (RuntimeError, AssertionError) as error:
            log.warning("The CUDA graph failed its check (%s); decoding without one.", brief(error))
            self.enabled = False
            return step
        return replay


def _record(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # libraries set up their workspaces on first use of a stream, which a capture forbids
    torch.cuda.current_stream().wait_stream(stream)
    # thread_local: NCCL's watchdog thread may query its events meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Draw:
        graph.replay()
        return output

    return replay
