"""The CUDA graph, both attention kernels and compiled blocks, against plain transformers. `make gpu` runs these."""

import pytest
import torch

from coati.assembly.builders import spec_of
from coati.batch import Row
from coati.distributed.world import World
from coati.models import ActorNetwork, Source, attention
from coati.rollout import NativeRollout, Sampling, token_attention
from coati.strategies import StrategyOptions, create_strategy
from tests.support.models import plain_lm, plain_log_probs, random_tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and `make gpu`")

PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([1, 50, 7, 7, 3, 99, 2, 11, 64])]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.15)])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_greedy_tokens_and_log_probs_agree_with_transformers(tiny, messages, family, precision, tolerance, compiled):
    folder = tiny.causal(family, hidden_size=256, initializer_range=0.05)
    strategy = create_strategy("naive", World.alone(), StrategyOptions(precision))
    engine = strategy.prepare(spec_of(ActorNetwork, Source.open(folder, "--pretrain")))
    assert not compiled or strategy.compile()
    rollout, plain = NativeRollout(engine), plain_lm(folder).requires_grad_(False)
    replies = rollout.generate(PROMPTS, range(len(PROMPTS)), Sampling(24, frozenset(), temperature=0))
    rows = [Row.reply(prompt, reply.tokens) for prompt, reply in zip(PROMPTS, replies, strict=True)]
    for row, reply, scored in zip(rows, replies, engine.infer(rows), strict=True):
        wanted = plain_log_probs(plain, row)
        best = plain(torch.tensor([row.tokens])).logits[0, row.trained[0] - 1 : -1].log_softmax(-1).amax(-1)
        for got in (torch.tensor(reply.log_probs), scored, best):  # a greedy token may differ only in a near tie
            torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)
    recorded = dict(rollout.graphs.recorded)
    again = rollout.generate(PROMPTS, range(len(PROMPTS)), Sampling(24, frozenset(), temperature=0))
    assert [reply.tokens for reply in again] == [reply.tokens for reply in replies]
    assert recorded and rollout.graphs.recorded == recorded, "graphs last from one rollout to the next"
    assert rollout.graphs.enabled and "failed" not in messages.text


@pytest.mark.parametrize("size", [64, 128])
def test_both_kernels_pass_their_checks(size):
    assert attention.kernel_agrees(World.alone().device, torch.bfloat16, size, True)
    for softcap_and_sinks in ((False, False), (True, True)):
        assert token_attention.kernel_agrees(
            World.alone().device, torch.bfloat16, 32, 8, size, size, *softcap_and_sinks
        )
