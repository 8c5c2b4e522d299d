"""The check of compiled blocks covers training, under each strategy that compiles."""

import pytest
import torch
from torch import nn

from coati.batch import Row, trial_batch
from coati.distributed.world import World
from coati.rollout.weights import is_compiled
from coati.strategies import Loss, StrategyOptions, compiling, create_strategy
from coati.strategies.spec import ModelSpec, OptimizerConfig

ROWS = [Row.reply([5], [7, 3, 9]), Row.reply([2, 4], [8])]


class Block(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).tanh()


class Model(nn.Module):
    """Tracing a real block takes seconds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.blocks = nn.Embedding(16, 8), nn.ModuleList([Block(8, 8), Block(8, 8)])

    def forward(self, batch):
        hidden = self.embedding(torch.tensor([row.tokens[i] for row in batch.rows for i in row.trained]))
        for block in self.blocks:
            hidden = block(hidden)
        return hidden.sum(-1)


@pytest.fixture
def engine():
    def build(name="naive"):
        return create_strategy(name, World(), StrategyOptions("fp32")).prepare(ModelSpec(Model), OptimizerConfig(0, 1))

    yield build
    torch._dynamo.reset()


def compile_with(backend, engine, monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", backend)
    batch = trial_batch()
    return compiling.compile_checked(
        engine.module, lambda: engine.outputs([batch])[0], engine.world, lambda: engine(batch)
    )


def grad_norm(engine):
    return engine.step(engine.micro_batches([ROWS]), lambda output, batch: Loss(output.sum())).grad_norm


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "colossalai_zero2", "deepspeed_zero2"])
def test_the_check_leaves_nothing_in_the_next_step(engine, monkeypatch, strategy):
    assert compile_with(lambda graph, _: graph.forward, checked := engine(strategy), monkeypatch)
    assert grad_norm(checked) == pytest.approx(grad_norm(engine()), rel=1e-5)


@pytest.mark.parametrize("strategy", ["naive", "fsdp"])
def test_right_outputs_with_wrong_gradients_are_refused(engine, monkeypatch, messages, strategy):
    def doubling_gradients(graph, _):
        return lambda *inputs: [2 * x - x.detach() if torch.is_tensor(x) else x for x in graph.forward(*inputs)]

    assert not compile_with(doubling_gradients, checked := engine(strategy), monkeypatch)
    assert "other gradients" in messages.text
    assert grad_norm(checked) == pytest.approx(grad_norm(engine()), rel=1e-5)


def test_a_graph_that_fails_after_the_check_runs_uncompiled(engine, monkeypatch):
    late = []

    def backend(graph, _):
        if late:
            late.append(graph)
            raise RuntimeError("no compiler")
        return graph.forward

    assert compile_with(backend, checked := engine(), monkeypatch)
    assert is_compiled(checked.module)
    late.append(None)
    torch._dynamo.reset()
    assert grad_norm(checked) == pytest.approx(grad_norm(engine()), rel=1e-5) and len(late) > 1
    assert not torch._dynamo.config.suppress_errors, "a program's own compiling is left as it was"
