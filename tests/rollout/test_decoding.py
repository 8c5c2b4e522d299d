import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from coati.batch import Row
from coati.models import ActorNetwork, Tuning
from coati.rollout import NativeRollout, Sampling, graph, native
from coati.rollout.sampler import Draw
from coati.strategies.spec import OptimizerConfig
from tests.support.models import CAUSAL, plain_lm, plain_log_probs, random_tokens
from tests.support.runs import engine_of

PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([1, 50, 7, 7, 3, 19, 2, 11, 4])]
SEEDS = list(range(len(PROMPTS)))
MANY_STOPS = frozenset(range(2, 400, 9))  # so that rows end at different times


def tokens_of(replies):
    return [reply.tokens for reply in replies]


@pytest.mark.parametrize("family", CAUSAL)
def test_greedy_decoding_equals_generate_on_each_prompt_alone(tiny, family):
    engine = engine_of(
        ActorNetwork, tiny.causal(family), Tuning(grad_checkpoint=True), optimizer=OptimizerConfig(1, 1), budget=90
    )
    replies = NativeRollout(engine).generate(PROMPTS, SEEDS, Sampling(12, MANY_STOPS, temperature=0))
    plain = plain_lm(tiny.causal(family))
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 12, "eos_token_id": list(MANY_STOPS)}
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        if family == "roberta":  # left to itself, `generate` counts from 0, where RoBERTa's own forward counts from 2
            options["position_ids"] = torch.arange(len(prompt))[None] + 2
        assert reply.tokens == plain.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    assert [reply.ended for reply in replies] == [reply.tokens[-1] in MANY_STOPS for reply in replies]
    assert engine.module.training


@pytest.mark.parametrize("family", CAUSAL)
def test_the_sampler_reports_the_models_own_log_probs(tiny, family):
    sampling = Sampling(10, MANY_STOPS, temperature=0.7, top_k=50, top_p=0.9)
    replies = NativeRollout(engine_of(ActorNetwork, tiny.causal(family))).generate(PROMPTS, SEEDS, sampling)
    plain = plain_lm(tiny.causal(family))
    assert len({len(reply.tokens) for reply in replies}) > 1
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        wanted = plain_log_probs(plain, Row.reply(prompt, reply.tokens), 0.7)
        assert_close(torch.tensor(reply.log_probs), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_reply_depends_on_its_prompt_and_seed_only(tiny, family, monkeypatch):
    rollout, sampling = NativeRollout(engine_of(ActorNetwork, tiny.causal(family))), Sampling(20, MANY_STOPS)
    together = tokens_of(rollout.generate(PROMPTS, SEEDS, sampling))
    assert together != tokens_of(rollout.generate(PROMPTS, SEEDS[::-1], sampling))
    assert together == tokens_of(rollout.generate(PROMPTS[::-1], SEEDS[::-1], sampling))[::-1]
    monkeypatch.setattr(native, "CPU_CACHE_BYTES", 1)  # a row at a time
    assert together == tokens_of(rollout.generate(PROMPTS, SEEDS, sampling))


def test_finished_rows_leave_the_batch(tiny):
    engine, rows = engine_of(ActorNetwork, tiny.causal("gpt2")), []
    engine.module.model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    replies = NativeRollout(engine).generate(PROMPTS * 4, range(36), Sampling(60, MANY_STOPS))
    assert sum(rows) <= 8 / 7 * sum(map(len, tokens_of(replies))) < 36 * len(rows) / 2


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


@pytest.mark.parametrize("family", ["gpt2", "opt", "llama", "roberta"])
def test_a_recorded_step_decodes_what_the_plain_loop_does(tiny, family, monkeypatch):
    recordings = []

    def record(step):
        with Recorder() as recorder:
            output = step()
        recordings.append(len(output.tokens))
        return lambda: recorder.replay() or output

    rollout = NativeRollout(engine_of(ActorNetwork, tiny.causal(family)))
    task = PROMPTS[2:] * 10, range(70), Sampling(90, frozenset(range(2, 400, 15)), top_k=300, top_p=0.99)
    wanted = tokens_of(rollout.generate(*task))
    monkeypatch.setattr(graph, "_record", record)
    rollout.graphs.enabled = True
    assert tokens_of(rollout.generate(*task)) == wanted
    assert rollout.graphs.enabled and len(recordings) == 2, "it records again after dropping rows"


def test_a_graph_that_disagrees_is_reported_and_not_used(monkeypatch, messages):
    graphs = graph.Graphs(enabled=True)
    monkeypatch.setattr(graph, "_record", lambda step: lambda: Draw(*torch.ones(3, 2)))

    def step():
        return Draw(*torch.zeros(3, 2))

    assert graphs.capture(step) is step and not graphs.enabled
    assert "failed its check" in messages.text
