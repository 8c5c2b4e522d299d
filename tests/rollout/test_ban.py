"""A multimodal policy never draws a placeholder token, and all log-probs of what it drew account for that."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coati.batch import Row
from coati.models import ActorNetwork, entropy, heads
from coati.models.entropy import ABSENT, TeacherDistribution, TiledWithEntropy
from coati.models.heads import LogitTransform, VocabularyHead
from coati.rollout import NativeRollout, Sampling
from tests.support import families
from tests.support.models import random_tokens
from tests.support.runs import engine_of


def renormalized(logits, banned):
    """The probabilities [N, V] with the banned tokens taken out."""
    probs = logits.double().softmax(1).index_fill(1, torch.tensor(banned, dtype=torch.long), 0)
    return probs / probs.sum(1, keepdim=True)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    banned=st.sets(st.sampled_from([1, 6, 7, 20, 28]), min_size=1),  # 28 has a tile to itself
    banned_for_teacher=st.sets(st.sampled_from([0, 7, 28])),
    cap=st.sampled_from([None, 0.4]),
    kept=st.sampled_from([0, 2**26]),
)
def test_the_heads_numbers_and_gradients_equal_the_formula(banned, banned_for_teacher, cap, kept):
    torch.manual_seed(0)
    banned, banned_for_teacher = tuple(banned), tuple(banned_for_teacher)
    head, targets, weights = VocabularyHead(8, 29), torch.tensor([0, 5, 8, 27, 13]), torch.randn(5, 3)
    hidden = (2 * torch.randn(5, 8)).requires_grad_()
    raw = torch.nn.functional.linear(hidden, head.weight, head.bias)
    logits = 2.0 * ((raw * cap).tanh() if cap else raw)
    states, matrix = torch.randn(5, 3), torch.randn(29, 3)
    teacher = TeacherDistribution(states, matrix, None, LogitTransform(1.5, None, banned_for_teacher))

    probs, taught = renormalized(logits, banned), renormalized(1.5 * states @ matrix.T, banned_for_teacher)
    log_probs, taught = probs.clamp(min=1e-300).log(), torch.where(taught > 0, taught.log(), ABSENT)
    columns = log_probs[range(5), targets], -(probs * log_probs).sum(1), (probs * (log_probs - taught)).sum(1)
    wanted = torch.stack(columns, 1).float()

    def with_gradients(output):
        loss = (output * weights[:, : output.shape[1]]).sum()
        return output, torch.autograd.grad(loss, [hidden, *head.parameters()], retain_graph=True)

    transform = LogitTransform(2.0, cap, banned)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads, "KEPT_LOGITS", kept)
        for module in (heads, entropy):
            patch.setattr(module, "tile_width", lambda rows, device: 7)
        tiled = head(hidden, targets, transform, TiledWithEntropy, teacher)
        whole = entropy.with_entropy(heads.ban(logits.clone(), banned), targets, teacher)
        for got in (tiled, whole, head(hidden, targets, transform)[:, None]):
            torch.testing.assert_close(with_gradients(got), with_gradients(wanted[:, : got.shape[1]]))
        torch.testing.assert_close(teacher.log_probs_of(targets), taught[range(5), targets].float())


@pytest.mark.parametrize(
    ("name", "pads", "count"), [("qwen3_5_mm", False, 2), ("gemma4_mm", False, 3), ("smolvlm_mm", True, 1)]
)
def test_a_model_that_loves_placeholders_draws_none_and_its_ratio_is_1(tmp_path, name, pads, count):
    model = families.plain(name, families.build(name, tmp_path))
    banned = list(range(families.TOKENS, families.TOKENS + count))
    with torch.no_grad():
        model.get_output_embeddings().weight[banned] *= 20
    model.save_pretrained(tmp_path)
    engine = engine_of(ActorNetwork, tmp_path)
    if pads:
        engine.module._use("sdpa")

    prompts = [random_tokens(5 + seed, seed) for seed in range(6)]
    replies = NativeRollout(engine).generate(prompts, range(6), Sampling(10, frozenset(), temperature=0.8))
    rows = [Row.reply(prompt, reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
    avoided = 0
    for row, reply, sampled, supervised in zip(rows, replies, engine.infer(rows, 0.8), engine.infer(rows), strict=True):
        logits = model(input_ids=torch.tensor([row.tokens])).logits[0, -11:-1].detach()
        probs, drawn = renormalized(logits / 0.8, banned), (range(10), reply.tokens)
        avoided += (logits / 0.8).softmax(1)[:, banned].sum()
        assert not set(reply.tokens) & set(banned)
        assert reply.log_probs == pytest.approx(probs[drawn].log().tolist(), abs=1e-4)
        assert sampled.tolist() == pytest.approx(reply.log_probs, abs=1e-4)
        assert reply.entropies == pytest.approx(torch.special.entr(probs).sum(1).tolist(), abs=1e-4)
        assert supervised.tolist() == pytest.approx(logits.log_softmax(1)[drawn].tolist(), abs=1e-4)
    assert avoided > 5  # so many would have been drawn
