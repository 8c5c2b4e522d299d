"""Prefix trees, and the shares and micro-batches that are cut for them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coati.batch import Row, cut_by_budget
from coati.distributed.world import World
from coati.prefixes import PrefixTree
from coati.strategies.cutting import BORROWED_COST, Lineup

CPU = torch.device("cpu")

turns = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 5, 20, 33])), min_size=1, max_size=4)
texts = turns.map(lambda turns: [token for token, length in turns for _ in range(length)])
rows = st.builds(lambda tokens, start: Row(tokens, range(start, len(tokens))), texts, st.integers(1, 30))
groups = st.lists(st.lists(rows, min_size=1, max_size=3), max_size=20)


def tree_of(groups, indices):
    return PrefixTree([row.tokens for index in indices for row in groups[index]], CPU)


def samples(prompts, replies):
    """Each its own group, with the samples of a prompt far apart."""
    return [[Row.reply([i] * 200, [100 + j] * 64)] for j in range(replies) for i in range(prompts)]


@given(st.lists(texts, min_size=1, max_size=8))
def test_a_place_in_the_tree_stands_for_one_prefix_and_long_prefixes_have_one_place(rows):
    tree = PrefixTree(rows, CPU)
    beginnings = [tuple(row[: i + 1]) for row in rows for i in range(len(row))]
    assert tree.tokens[tree.places].tolist() == [prefix[-1] for prefix in beginnings]
    assert tree.positions[tree.places].tolist() == [len(prefix) - 1 for prefix in beginnings]
    pairs = set(zip(tree.places.tolist(), beginnings, strict=True))
    assert len(pairs) == len(tree.tokens)
    assert sum(len(prefix) >= 16 for _, prefix in pairs) == sum(len(prefix) >= 16 for prefix in set(beginnings))


@pytest.mark.parametrize(("opening", "rest"), [(1, 20), (15, 20), (30, 1000)])
def test_a_short_opening_is_not_shared(opening, rest):
    assert PrefixTree([[1] * opening + [i] * rest for i in (2, 3)], CPU).borrowed == [0, 0]


@given(groups, st.integers(1, 400))
def test_micro_batches_hold_each_group_once_within_the_budget(groups, budget):
    batches = Lineup(groups).micro_batches(budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(groups)))
    for batch in (batch for batch in batches if len(batch) > 1):
        tree = tree_of(groups, batch)
        assert len(tree.tokens) + BORROWED_COST * sum(tree.borrowed) <= budget
        assert sum(len(row.trained) for index in batch for row in groups[index]) <= budget


@given(st.lists(st.integers(1, 60), max_size=30), st.integers(1, 200))
def test_rows_that_share_nothing_are_cut_by_length(lengths, budget):
    lineup = Lineup([[Row.scored([-i] * length)] for i, length in enumerate(lengths)])
    assert lineup.micro_batches(budget) == cut_by_budget([[length] for length in lengths], budget)


@given(groups, st.integers(1, 5))
def test_the_shares_of_all_ranks_make_the_whole(groups, ranks):
    shares = [Lineup(groups).share(World(rank, ranks)) for rank in range(ranks)]
    assert sorted(index for share in shares for index in share) == list(range(len(groups)))


@pytest.mark.parametrize(("budget", "computed"), [(2048, [1424]), (1300, [712, 712]), (531, [456] * 4)])
def test_a_prompt_is_computed_as_seldom_as_the_budget_allows(budget, computed):
    batch = samples(2, 8)
    batches = Lineup(batch).micro_batches(budget)
    assert [len(tree_of(batch, part).tokens) for part in batches] == computed


@pytest.mark.parametrize(("prompts", "ranks", "computed"), [(4, 2, 1424), (3, 2, 1168), (1, 4, 328)])
def test_ranks_get_whole_prompts_as_far_as_they_stay_even(prompts, ranks, computed):
    batch = samples(prompts, 8)
    for rank in range(ranks):
        assert len(tree_of(batch, Lineup(batch).share(World(rank, ranks))).tokens) == computed
