import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coati.batch import Row, TokenBatch, cut_by_budget
from coati.distributed.world import World
from coati.seeding import cycled
from coati.strategies.spec import OptimizerConfig

groups = st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=2), max_size=30)


@given(groups, st.integers(1, 200), st.booleans())
def test_micro_batches_hold_each_group_once_within_the_budget(groups, budget, padded):
    batches = cut_by_budget(groups, budget, padded)
    assert sorted(index for batch in batches for index in batch) == list(range(len(groups)))
    for batch in (batch for batch in batches if len(batch) > 1):
        lengths = [length for index in batch for length in groups[index]]
        cost = len(lengths) * max(lengths) if padded else sum(lengths)
        assert cost <= budget and sum(lengths) >= 0.75 * cost


def test_rows_that_fit_share_a_micro_batch():
    assert cut_by_budget([[1], [50], [9]], 60) == [[1, 2, 0]]


@given(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=9), min_size=1, max_size=6))
def test_masks_come_from_lengths_and_not_from_the_pad_id(sequences):
    batch = TokenBatch([Row.reply(tokens[:1], tokens[1:]) for tokens in sequences], torch.device("cpu"))
    padded, mask = batch.padded(pad_id=0)
    assert [row[keep].tolist() for row, keep in zip(padded, mask, strict=True)] == sequences
    assert [part.tolist() for part in batch.split(batch.tokens[batch.trained])] == [row[1:] for row in sequences]


@given(st.lists(st.integers(1, 99)), st.integers(1, 5))
def test_the_shares_of_all_ranks_make_the_whole(costs, ranks):
    shares = [World(rank, ranks).share(costs, int) for rank in range(ranks)]
    assert sorted(cost for share in shares for cost in share) == sorted(costs)
    assert max(map(sum, shares)) - min(map(sum, shares)) <= max(costs, default=0)


@given(st.integers(1, 20), st.integers(0, 60))
def test_prompts_cycle_through_all_before_any_repeats(size, split):
    stream = cycled(size, 0, split, 7) + cycled(size, split, 60 - split, 7)
    assert stream == cycled(size, 0, 60, 7)
    assert sorted(stream[:size]) == sorted(stream[size : 2 * size]) == list(range(size))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 2, 2, 2, 2, 2]), ("linear", [1, 2, 2, 1.5, 1, 0.5]), ("cosine", [1, 2, 2, 1.7071, 1, 0.2929])],
)
def test_warm_up_then_decay(schedule, rates):
    config = OptimizerConfig(lr=2, total_steps=6, schedule=schedule, warmup_steps=2)
    assert [config.lr_at(step) for step in range(6)] == pytest.approx(rates, abs=1e-4)
