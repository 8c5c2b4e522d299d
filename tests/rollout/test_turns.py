"""Rows that pause and go on, and strings that end a reply."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

import coati
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import ActorNetwork
from coati.rollout import NativeRollout, Reply, Request, Sampling, StopStrings, native
from coati.rollout.paged import PagedDecoder
from coati.rollout.remote import RoundRollout
from tests.rollout.test_decoding import MANY_STOPS, assert_exact, passes_of, tokens_of, warm
from tests.support import families
from tests.support.models import plain_lm, random_tokens
from tests.support.runs import engine_of

SAMPLING = Sampling(30, MANY_STOPS)


class Game:
    """Each row has up to three turns. Some get no new tokens, and some have their history rewritten."""

    def __init__(self, seed=0, rows=6, rewrites=True):
        self.seed, self.rewrites, self.events = seed, rewrites, []
        self.turns = [[Request(random_tokens(5 + 15 * (row // 3), row // 3), row, 3 + 3 * row)] for row in range(rows)]
        self.replies = [[] for _ in range(rows)]

    def play(self, interact):
        interact([turns[0] for turns in self.turns], SAMPLING, self.respond)
        return self

    def respond(self, row, reply):
        self.events.append(("ended", row))
        self.replies[row].append(reply)
        dice, turn = random.Random(f"{self.seed} {row} {len(self.replies[row])}"), len(self.replies[row])
        if turn == 3 and row % 2:
            return None
        context = self.turns[row][-1].prompt + reply.tokens
        if self.rewrites and dice.random() < 0.4:
            context = context[: dice.randint(1, len(context))]
        context += random_tokens(dice.choice([0, 1, 20]), dice.randrange(99))

        def next_turn():
            self.events.append(("asked", row))
            if turn < 3:
                self.turns[row].append(Request(context, dice.getrandbits(63), dice.randint(1, 20)))
                return self.turns[row][-1]
            return None

        return next_turn

    def flat(self):
        return [request for turns in self.turns for request in turns], [reply for own in self.replies for reply in own]


class InRounds(RoundRollout):
    """It keeps no cache between turns, as a remote rollout does not."""

    def __init__(self, rollout):
        self.rollout, self.world = rollout, rollout.world

    def complete(self, requests, sampling):
        return self.rollout.complete(requests, sampling)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "bloom"])
def test_each_turn_gets_the_reply_that_its_request_gets_alone(tiny, family):
    rollout = NativeRollout(engine_of(ActorNetwork, tiny.causal(family), budget=40))
    requests, replies = Game().play(rollout.interact).flat()
    assert len(replies) == 18
    for request, reply in zip(requests, replies, strict=True):
        sampling = replace(SAMPLING, max_new_tokens=request.max_new_tokens)
        [alone] = rollout.generate([request.prompt], [request.seed], sampling)
        assert (reply.tokens, reply.ended) == (alone.tokens, alone.ended)
    assert_exact(plain_lm(tiny.causal(family)), [request.prompt for request in requests], replies)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3", "qwen3_5_text", "lfm2"])
def test_later_turns_honour_windows_caps_sinks_narrow_values_and_states(family, tmp_path, monkeypatch):
    monkeypatch.setattr("coati.rollout.token_attention.MOST_QUERIES", 8)
    folder = families.build(family, tmp_path, initializer_range=0.2)
    requests, replies = Game().play(NativeRollout(engine_of(ActorNetwork, folder)).interact).flat()
    assert_exact(families.plain(family, folder), [request.prompt for request in requests], replies)


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 9), st.integers(0, 12), st.booleans())
def test_no_schedule_changes_a_token(tiny, seed, blocks, most_rows, patience, in_bursts):
    rollout = warm(engine_of(ActorNetwork, tiny.causal("llama", num_hidden_layers=1)))
    wanted = tokens_of(Game(seed, 9).play(InRounds(rollout).interact).flat()[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "CPU_CACHE_BYTES", blocks * rollout.cache.place_bytes)
        patch.setattr(PagedDecoder, "patience", patience)
        rollout._most_rows, rollout.graphs._record, rollout.graphs.enabled = lambda _: most_rows, lambda f: f, in_bursts
        assert tokens_of(Game(seed, 9).play(rollout.interact).flat()[1]) == wanted


def test_the_cache_is_kept_between_turns(tiny):
    engine = engine_of(ActorNetwork, tiny.causal("llama"))
    rollout, passes = warm(engine), passes_of(engine)
    game = Game(rewrites=False).play(rollout.interact)
    last_turns = zip(game.turns, game.replies, strict=True)
    written = sum(len(turns[-1].prompt) + len(replies[-1].tokens) - 1 for turns, replies in last_turns)
    assert sum(rows * length for rows, length in passes) == written - 2 * (5 + 20), "three rows share each prompt"


def test_a_turns_end_is_told_at_once_and_asked_about_when_no_row_is_left_to_decode(tiny):
    engine, game = engine_of(ActorNetwork, tiny.causal("llama")), Game()
    rollout = warm(engine)
    engine.module.model.lm_head.register_forward_hook(lambda *_: game.events.append("pass"))
    game.play(rollout.interact)
    for row, (first, *_) in enumerate(game.replies):
        assert game.events[: game.events.index(("ended", row))].count("pass") == len(first.tokens)
    kinds = [event[0] for event in game.events if event != "pass"]
    assert kinds[:24] == (["ended"] * 6 + ["asked"] * 6) * 2


def test_paused_rows_do_not_wait_for_the_end_of_a_very_long_turn(tiny, monkeypatch):
    monkeypatch.setattr(PagedDecoder, "patience", 5)
    ended = []

    def respond(row, _):
        ended.append(row)
        return lambda: Request([5, 6], row, 2) if row and ended.count(row) == 1 else None

    requests = [Request([5], row, 2 if row else 20) for row in range(3)]
    NativeRollout(engine_of(ActorNetwork, tiny.causal("gpt2"))).interact(requests, Sampling(9, frozenset()), respond)
    assert ended == [1, 2, 1, 2, 0]


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_requests_own_limit_keeps_a_long_row_within_the_models_positions(tiny, family):
    rollout = NativeRollout(engine_of(ActorNetwork, tiny.causal(family)))
    requests = [Request(random_tokens(127), 0, 3), *(Request([5], seed, 9) for seed in range(9))]
    assert [len(reply.tokens) for reply in rollout.complete(requests, Sampling(9, frozenset()))] == [3] + [9] * 9


def sentencepiece_like():
    """It drops a text's first space, and spells unknown characters in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(999), strict=False)), [("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


TOKENIZERS = [sentencepiece_like(), built_in_tokenizer()]
LETTERS = st.sampled_from("ab \né猫")


@given(st.sampled_from(TOKENIZERS), st.text(LETTERS, min_size=1), st.text(LETTERS, min_size=1, max_size=2))
def test_a_reply_is_cut_after_the_token_that_completes_a_stop_string(tokenizer, text, stop):
    encoding = tokenizer(text, add_special_tokens=False)
    tokens, sampling = encoding["input_ids"], Sampling(9, frozenset(), stop_strings=StopStrings([stop, "x"], tokenizer))
    reply = Reply.without_entropies(tokens, [0.0] * len(tokens), sampling)
    end = text.find(stop) + len(stop) if stop in text else len(text)
    starts = [encoding.token_to_chars(index).start for index in range(len(tokens))]
    assert (reply.tokens, reply.ended) == (tokens[: sum(start < end for start in starts)], stop in text)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_decoding_ends_at_a_stop_string_with_the_tokens_as_sampled(tiny, family):
    rollout, tokenizer = NativeRollout(engine_of(ActorNetwork, tiny.causal(family))), built_in_tokenizer()
    task, sampling = ([tokenizer.encode("the e")] * 12, range(12)), Sampling(6, frozenset())
    whole = rollout.generate(*task, sampling)
    stopped = rollout.generate(*task, replace(sampling, stop_strings=StopStrings(["e"], tokenizer)))
    for free, reply in zip(whole, stopped, strict=True):
        end = next((end for end in range(1, 7) if "e" in tokenizer.decode(free.tokens[:end])), None)
        assert (reply.tokens, reply.ended) == (free.tokens[:end], end is not None)
    assert {reply.ended for reply in stopped} == {True, False}


def test_chat_stops_at_a_string(tiny):
    options = {"pretrain": tiny.causal("gpt2"), "input": "My phone", "max_new_tokens": 30}
    whole, stopped = coati.chat(coati.ChatConfig(**options)), coati.chat(coati.ChatConfig(**options, stop=["e", "t"]))
    assert whole.startswith(stopped) and len(stopped) < len(whole) and {"e", "t"} & set(stopped)
