"""Hybrid models decode over coati's own cache: rows are refilled, share their prompt's state and keep their own."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import ActorNetwork
from coati.rollout import NativeRollout, Sampling, StopStrings
from coati.rollout.blocks import HybridManager
from coati.rollout.paged import PagedDecoder
from tests.rollout import test_turns
from tests.rollout.test_decoding import MANY_STOPS, PROMPTS, assert_exact, passes_of, warm
from tests.rollout.test_graph import recordings, with_graphs  # noqa: F401
from tests.rollout.test_turns import Game
from tests.support import families
from tests.support.runs import engine_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.build("qwen3_5_text", tmp_path_factory.mktemp("hybrid"), initializer_range=0.2)


def assert_played_exactly(game, folder):
    requests, replies = game.flat()
    assert_exact(families.plain("qwen3_5_text", folder), [request.prompt for request in requests], replies)


@settings(max_examples=10)
@given(
    st.integers(0, 999), st.integers(1, 30), st.integers(2, 20), st.integers(1, 9), st.integers(0, 12), st.booleans()
)
def test_no_schedule_changes_a_log_prob_or_leaves_a_slot_taken(folder, seed, blocks, slots, rows, patience, in_bursts):
    rollout, manager = warm(engine_of(ActorNetwork, folder)), HybridManager(blocks, slots)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PagedDecoder, "patience", patience)
        patch.setattr(test_turns, "SAMPLING", replace(test_turns.SAMPLING, stop_strings=stop_at("e")))
        rollout.cache.manager, rollout._most_rows = lambda _: manager, lambda _: rows
        rollout.graphs._record, rollout.graphs.enabled = lambda step: step, in_bursts
        assert_played_exactly(Game(seed, 9).play(rollout.interact), folder)
    assert manager.slots.users[:2] == [1, 1] and not any(manager.slots.users[2:])
    assert len(manager.slots.users) <= max(slots, 4), "one row may go past the limit"


def stop_at(string):
    return StopStrings([string], built_in_tokenizer())


@pytest.mark.parametrize("in_graphs", [False, True])
def test_a_groups_prompt_is_read_once_and_states_are_kept_between_turns(folder, in_graphs, recordings):  # noqa: F811
    engine = engine_of(ActorNetwork, folder)
    rollout = with_graphs(engine) if in_graphs else NativeRollout(engine)
    rollout.generate([], [], Sampling(1, frozenset()))
    passes = passes_of(engine)
    game = Game(rewrites=False).play(rollout.interact)
    assert_played_exactly(game, folder)
    results = sum(
        len(later.prompt) - len(earlier.prompt) - len(reply.tokens)
        for turns, replies in zip(game.turns, game.replies, strict=True)
        for earlier, later, reply in zip(turns, turns[1:], replies, strict=False)
    )
    prefilled = sum(length for rows, length in passes if rows == 1 and (length > 1 or in_graphs))
    assert results - 12 <= prefilled - (4 + 19) <= results, "a prefill of one token looks like a step"
    assert bool(recordings) == in_graphs == rollout.graphs.enabled


def test_a_late_row_takes_a_finished_rows_place_and_its_groups_state(folder, monkeypatch):
    monkeypatch.setattr(NativeRollout, "_most_rows", lambda *_: 4)
    rollout, prompts = warm(engine := engine_of(ActorNetwork, folder)), [PROMPTS[1]] * 24
    passes = passes_of(engine)
    replies = rollout.generate(prompts, range(24), Sampling(60, MANY_STOPS))
    assert_exact(families.plain("qwen3_5_text", folder), prompts, replies)
    steps = [rows for rows, length in passes if length == 1]
    assert [length for _, length in passes if length > 1] == [49] and sum(steps) > 3 * len(steps)
