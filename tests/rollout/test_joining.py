"""Requests join a decoder that is running. Replies are checked against each request alone, and plain transformers."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import pytest

from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import ActorNetwork
from coati.rollout import Request, Sampling, StopStrings
from coati.rollout.blocks import HybridManager
from tests.rollout.test_decoding import assert_exact, passes_of, tokens_of, warm
from tests.rollout.test_turns import InRounds
from tests.support import families
from tests.support.models import plain_lm, random_tokens
from tests.support.runs import engine_of

SAMPLING = Sampling(1, frozenset())  # only a request's own limit ends a reply
EARLY = [Request(random_tokens(40), 0, 20), Request(random_tokens(6), 1, 20)]
LATE = [Request(random_tokens(9), 2, 5), replace(EARLY[0], seed=3, max_new_tokens=5)]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return families.build("qwen3_5_text", tmp_path_factory.mktemp("hybrid"), initializer_range=0.2)


@pytest.fixture(params=["fast", "plain", "hybrid"])
def route(request, tiny):
    """A rollout, and its model in plain transformers."""
    if request.param == "hybrid":
        folder = request.getfixturevalue("hybrid")
        return warm(engine_of(ActorNetwork, folder)), families.plain("qwen3_5_text", folder)
    folder = tiny.causal({"fast": "gpt2", "plain": "bloom"}[request.param])
    return warm(engine_of(ActorNetwork, folder)), plain_lm(folder)


def finish(decoder):
    """The replies of all unfinished rows, in the order in which they came."""
    replies = {}
    while decoder.unfinished:
        replies |= decoder.step()
    return replies


def assert_as_alone(route, requests, replies):
    rollout, model = route
    assert tokens_of(replies) == [rollout.complete([request], SAMPLING)[0].tokens for request in requests]
    assert_exact(model, [request.prompt for request in requests], replies)


def test_requests_added_in_mid_decode_share_steps_with_the_running_ones(route):
    rollout, replies = route[0], {}
    passes = passes_of(rollout.engine)

    def loop(decoder):
        for number, request in enumerate(EARLY):
            decoder.add(number, request)
        assert [decoder.step() for _ in range(6)] == [{}] * 6
        assert passes[-1] == (2, 1)
        for number, request in enumerate(LATE, 2):
            decoder.add(number, request)
        replies.update(finish(decoder))

    rollout.decode(SAMPLING, loop)
    assert set(list(replies)[:2]) == {2, 3}, "the late requests are shorter, and finish first"
    assert passes.count((4, 1)) >= 4, "a prefill may draw the first of the five tokens"
    assert len(passes) <= 22, "the late requests cost one prefill, and no step of their own"
    assert_as_alone(route, EARLY + LATE, [replies[number] for number in range(4)])


def test_a_paused_row_goes_on_beside_a_running_one_and_keeps_its_cache(route):
    rollout, requests, replies = route[0], [EARLY[1], replace(EARLY[0], max_new_tokens=3)], {}
    passes = passes_of(rollout.engine)

    def loop(decoder):
        decoder.add(0, requests[0])
        decoder.add(1, requests[1])
        while not (first := decoder.step()):
            pass
        assert [decoder.step() for _ in range(3)] == [{}] * 3
        requests[1] = Request(requests[1].prompt + first[1].tokens + random_tokens(7), 9, 4)
        passes.clear()
        decoder.add(1, requests[1])
        replies.update(finish(decoder))

    rollout.decode(SAMPLING, loop)
    assert passes.count((2, 1)) >= 3
    if not rollout.engine.module.pads:
        assert max(length for _, length in passes) <= 1 + 7, "only the last drawn token and the new ones are read"
    assert_as_alone(route, requests, [replies[0], replies[1]])


def test_a_dropped_row_gets_no_reply_and_frees_its_cache(route, monkeypatch):
    rollout, replies, shown = route[0], {}, []
    monkeypatch.setattr(rollout, "_most_rows", lambda _: 2)

    def loop(decoder):
        for number, request in enumerate(EARLY + LATE):
            decoder.add(number, request, shown.append if number == 0 else None)
        while len(shown) < 3:
            decoder.step()
        decoder.drop(0)  # it is running
        decoder.drop(2)  # it is waiting
        replies.update(finish(decoder))
        for number in replies:
            decoder.drop(number)
        assert decoder.step() == {}
        if not rollout.engine.module.pads:
            manager = decoder.scheduler.blocks
            assert not any(manager.blocks.users[1:])
            assert not (isinstance(manager, HybridManager) and any(manager.slots.users[2:]))

    rollout.decode(SAMPLING, loop)
    assert sorted(replies) == [1, 3] and len(shown) == 3
    assert_as_alone(route, [EARLY[1], LATE[1]], [replies[1], replies[3]])


def test_a_request_stops_at_its_own_strings_and_at_those_of_the_batch(route):
    rollout, tokenizer = route[0], built_in_tokenizer()
    [free] = rollout.complete(EARLY[:1], SAMPLING)

    def stop_at(string):
        end = next(end for end in range(1, 21) if string in tokenizer.decode(free.tokens[:end]))
        return StopStrings([string], tokenizer), free.tokens[:end]

    letters = dict.fromkeys(filter(str.isascii, tokenizer.decode(free.tokens)))
    (soon, short), *_, (late, long) = map(stop_at, letters)
    requests = [replace(EARLY[0], stop_strings=soon), EARLY[0]]
    assert len(short) < len(long)
    assert tokens_of(rollout.complete(requests, SAMPLING)) == [short, free.tokens]
    assert tokens_of(rollout.complete(requests, replace(SAMPLING, stop_strings=late))) == [short, long]


def test_in_rounds_a_late_request_joins_the_next_round(tiny):
    native, rounds, shown = warm(engine_of(ActorNetwork, tiny.causal("gpt2"))), [], []

    def loop(decoder):
        for numbers in ([0, 1], [0, 2]):
            for number in numbers:
                decoder.add(number, (LATE + EARLY)[number], shown.append)
            rounds.append({number: reply.tokens for number, reply in decoder.step().items()})

    InRounds(native).decode(SAMPLING, loop)
    alone = [native.complete([request], SAMPLING)[0].tokens for request in LATE + EARLY]
    assert rounds == [{0: alone[0], 1: alone[1]}, {0: alone[0], 2: alone[2]}]
    assert shown == [alone[number] for number in (0, 1, 0, 2)]


def test_a_running_row_cannot_be_given_another_request(tiny):
    def loop(decoder):
        decoder.add(0, EARLY[0])
        decoder.add(0, EARLY[1])

    with pytest.raises(ValueError, match="Row 0 is still being decoded"):
        warm(engine_of(ActorNetwork, tiny.causal("gpt2"))).decode(SAMPLING, loop)


def test_other_threads_get_their_replies_through_a_queue(route):
    inbox, requests = SimpleQueue(), EARLY + LATE

    def ask(request):
        inbox.put((request, reply := Future()))
        return reply.result(60)

    def serve(decoder):
        futures = []
        while len(futures) < len(requests) or decoder.rows:
            while not inbox.empty() or not decoder.rows:
                request, future = inbox.get(timeout=60)
                decoder.add(len(futures), request)
                futures.append(future)
            for number, reply in decoder.step().items():
                futures[number].set_result(reply)
                decoder.drop(number)

    with ThreadPoolExecutor(2) as clients:
        replies = clients.map(ask, requests)
        route[0].decode(SAMPLING, serve)
    assert_as_alone(route, requests, list(replies))
