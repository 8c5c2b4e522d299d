"""The logic around CUDA graphs, with a recorder of operations in their place."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from coati.models import ActorNetwork
from coati.rollout import NativeRollout, Sampling
from coati.rollout.graph import Graphs, StepInputs
from coati.rollout.sampler import Draw
from coati.strategies.spec import OptimizerConfig
from tests.support.models import random_tokens
from tests.support.runs import engine_of

PROMPTS = [random_tokens(length, length) for length in (7, 1, 40, 3, 19)] * 4
TASK = PROMPTS, range(20), Sampling(40, frozenset(range(2, 400, 15)), top_k=300, top_p=0.99)
INPUTS = StepInputs(*torch.full((5, 2), 5), torch.ones(2, 1))


class Recorder(TorchDispatchMode):
    """Works as a CUDA graph does: it keeps the operations and their tensors, and forgets the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert not any(name in str(operation) for name in ("_local_scalar_dense", "nonzero")), "it waits for the device"
        result = operation(*arguments, **options or {})
        self.calls.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        for operation, arguments, options, kept in self.calls:
            results = operation(*arguments, **options)
            for old, new in zip(*((x,) if torch.is_tensor(x) else x or () for x in (kept, results)), strict=True):
                if old.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
                    old.copy_(new)


@pytest.fixture
def recordings(monkeypatch):
    """The rows of each step that has been recorded."""
    rows = []

    def record(_, step):
        with Recorder() as recorder:
            output = step()
        rows.append(len(output.tokens))
        return lambda: recorder.replay() or output

    monkeypatch.setattr(Graphs, "_record", record)
    return rows


def with_graphs(engine):
    rollout = NativeRollout(engine)
    rollout.graphs.enabled = True
    return rollout


def tokens_of(rollout, task=TASK):
    return [reply.tokens for reply in rollout.generate(*task)]


@pytest.mark.parametrize("family", ["gpt2", "opt", "llama", "roberta", "mistral"])
def test_a_recorded_step_decodes_what_the_plain_loop_does(tiny, family, recordings):
    engine = engine_of(ActorNetwork, tiny.causal(family))
    rollout = with_graphs(engine)
    assert tokens_of(rollout) == tokens_of(NativeRollout(engine))
    assert rollout.graphs.enabled and set(recordings) == {32, 16}, "a smaller batch gets a smaller graph"
    assert not rollout.graphs.recorded, "nothing lasts without memory for it"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_graphs_last_between_rollouts_and_see_the_new_weights(tiny, precision, recordings, monkeypatch):
    monkeypatch.setattr(NativeRollout, "_bytes_to_keep", lambda *_: 2**30)
    engine = engine_of(ActorNetwork, tiny.causal("gpt2"), optimizer=OptimizerConfig(1, 1), precision=precision)
    rollout, task = with_graphs(engine), (PROMPTS[:3], range(3), Sampling(6, frozenset()))
    before = tokens_of(rollout, task)
    for weight in engine.module.parameters():
        weight.data.add_(0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    after = tokens_of(rollout, task)
    assert len(recordings) == 1 and rollout.graphs.enabled
    assert before != after == tokens_of(with_graphs(engine), task)

    recordings.clear()
    for weight in engine.module.parameters():
        weight.data = weight.data.clone()
    assert tokens_of(rollout, task) == after and len(recordings) == 1, "weights that moved need a new graph"


def echo(inputs):
    return Draw(inputs.tokens + 1, inputs.positions.float(), torch.zeros(2))


@pytest.mark.parametrize("stale", ["tokens", "log_probs"])
def test_a_graph_that_ignores_its_inputs_is_reported_and_not_used(monkeypatch, messages, stale):
    def record(_, step):
        first = step()
        return lambda: step()._replace(**{stale: getattr(first, stale)})

    monkeypatch.setattr(Graphs, "_record", record)
    graphs = Graphs(enabled=True)
    torch.testing.assert_close(graphs.run(echo, INPUTS), echo(INPUTS))
    assert not graphs.enabled and "failed its check" in messages.text


def test_running_out_of_memory_costs_one_rollout_its_graph(monkeypatch):
    attempts = []

    def record(_, step):
        attempts.append(step)
        if len(attempts) == 1:
            raise torch.OutOfMemoryError
        return step

    monkeypatch.setattr(Graphs, "_record", record)
    graphs = Graphs(enabled=True)
    for rollout in (1, 2):
        graphs.begin(None)
        assert [graphs.run(echo, INPUTS).tokens.tolist() for _ in range(2)] == [[6, 6]] * 2
        assert (len(attempts), len(graphs.recorded)) == (rollout, rollout - 1)
