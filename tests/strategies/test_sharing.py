"""With shared prefixes and with a balancing loss, a step is that of plain transformers, however it is split."""

import json

import pytest

from coati import prefixes
from tests.support.forks import on_ranks
from tests.support.sharing import BALANCED, GROUPS, ROWS, plain_step, source_of, step, steps_on_ranks

TOKENS = sum(len(row.tokens) for row in ROWS)


def test_a_step_is_the_same_with_and_without_shared_prefixes(monkeypatch):
    source = source_of("gpt2")
    shared, split = step(source), step(source, budget=45)
    monkeypatch.setattr(prefixes, "SHORTEST_SHARED", 1000)
    apart = step(source)
    for result in (shared, split, apart):
        assert result[:2] == pytest.approx(plain_step(source), rel=1e-5)
    distinct = {tuple(row.tokens[: i + 1]) for row in ROWS for i in range(len(row.tokens))}
    assert len(distinct) == shared[2] < split[2] < apart[2] == TOKENS


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next"])
def test_the_balancing_loss_is_that_of_the_whole_batch(family):
    source = source_of(family, **BALANCED)
    wanted = plain_step(source)
    for budget in (None, 60):
        assert step(source, budget=budget)[:2] == pytest.approx(wanted, rel=1e-5)


def test_there_is_no_balancing_loss_unless_the_config_asks():
    source = source_of("qwen3_moe", router_aux_loss_coef=0.5)
    assert step(source)[:2] == pytest.approx(plain_step(source), rel=1e-5)


def test_two_ranks_take_the_same_step(tmp_path):
    everything = len(GROUPS)
    cases = [
        ("llama", {}, "fsdp", None, everything),
        *(("qwen3_moe", BALANCED, name, 45, everything) for name in ("ddp", "fsdp", "deepspeed_zero3")),
        ("qwen3_moe", BALANCED, "fsdp", None, 1),  # one rank has no row
    ]
    on_ranks(2, steps_on_ranks, cases, tmp_path)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for (family, changes, name, _, count), first, second in zip(cases, *results, strict=True):
        wanted = plain_step(source_of(family, **changes), GROUPS[:count])
        assert first[:2] == second[:2] == pytest.approx(wanted, rel=1e-5), name
    assert results[0][0][2] + results[1][0][2] < TOKENS / 2
