"""What the policy is given for each turn."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from coati.agents.context import ContextBuilder
from coati.data import Conversation, Turn
from tests.support.agents import scripted
from tests.support.templates import codec_for, trained_turns, trl_template
from tests.support.tool_file import Game, add

ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def plain(codec, messages, tools=None):
    return codec.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("", "</s>"),
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
    ],
)
def test_each_turn_gets_what_transformers_would_give_it_in_one_row(name, end, tmp_path):
    with scripted(name and trl_template(name), tools=add) as play:
        [own] = play([ADD + end, ADD + "\n" + ADD + end, "3" + end])
    play.codec.tokenizer.save_pretrained(tmp_path)  # the common form is saved with the model
    play.codec.tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert [message["role"][0] for message in own.messages] == list("atatta") and own.ended
    assert own.messages[1] == {"role": "tool", "content": "3", "name": "add"}
    wanted = [plain(play.codec, own.prompt + own.messages[:count], [add]) for count in (0, 2, 5)]
    assert [context for context, _ in trained_turns(play.codec, own.rows)] == wanted and len(own.rows) == 1


@pytest.mark.parametrize(
    "parts",
    [
        ["Let me he", "lp. ", ADD],  # tokens that the tokenizer would not choose
        ['<tool_call>{"arguments":{"b":2,"a":1},"name":"add"}</tool_call> '],  # a call that the template would tidy
        ["Hm<pad>\n", ADD],  # a special token, which messages leave out
    ],
)
def test_sampled_tokens_stay_in_the_context_as_they_are(parts):
    with scripted(trl_template("qwen2_5"), tools=add) as play:
        [own] = play([[*parts, "<|im_end|>"], "3<|im_end|>"])
    encode = play.codec.tokenizer.encode
    answer = "<|im_end|>\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    after = [token for part in (*parts, answer, "3<|im_end|>") for token in encode(part, add_special_tokens=False)]
    assert [row.tokens for row in own.rows] == [plain(play.codec, own.prompt, [add]) + after]


@pytest.mark.parametrize(("name", "rows"), [("qwen3", 3), ("qwen2_5", 1)])
def test_a_template_that_drops_thoughts_is_followed_and_each_thought_is_still_trained(name, rows):
    turns = [f"<think>\nidea {turn}\n</think>\n\n{turn}<|im_end|>" for turn in (1, 2, 3)]
    with scripted(trl_template(name), environment=Game) as play:
        [own] = play(turns, [{"start": 0}])
    wanted = [plain(play.codec, own.prompt + own.messages[:count]) for count in (0, 2, 4)]
    assert trained_turns(play.codec, own.rows) == list(zip(wanted, turns, strict=True)) and len(own.rows) == rows
    assert ("idea 1" in play.codec.tokenizer.decode(wanted[2])) == (rows == 1)
    assert own.prompt == [{"role": "user", "content": "Hi. Play."}] and own.turn_rewards == [1.0, 0.0, 0.25]


def test_thought_marks_that_are_special_tokens_count_and_an_end_token_that_is_spelled_out_does_not():
    codec = codec_for(trl_template("qwen3"))
    codec.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    parts, builder = ["<think>\nidea\n</think>\n\nsay <|im_", "end|>", "<|im_end|>"], ContextBuilder(codec)
    reply = [token for part in parts for token in codec.tokenizer.encode(part, add_special_tokens=False)]
    first = builder.first(Conversation((Turn("user", "Hi."),), "dialogue"))
    turn = Turn.of(codec.reader.read(first.tokens, reply).unsplit_message)
    tokens = builder.following(first, reply, turn, [Turn("user", "Again.")]).tokens
    assert "assistant\nsay <|im_end|><|im_end|>\n" in codec.tokenizer.decode(tokens) and tokens.count(reply[-1]) == 3


def test_a_game_goes_on_after_a_turn_that_is_cut_off_and_its_end_token_is_not_trained():
    with scripted(environment=Game) as play:
        [own] = play(["1", "2 ", "3</s>"], [{"start": 0}])
    assert own.rows[0].tokens[:-2] == plain(play.codec, own.prompt + own.messages[:4])
    assert [text for _, text in trained_turns(play.codec, own.rows)] == ["1", "2 ", "3</s>"] and not own.ended


def test_calls_are_parsed_as_the_tokenizer_says():
    with scripted(trl_template("qwen3_5_nothink"), tools=add) as play:
        play.codec.tokenizer.response_template = pytest.importorskip("trl.chat_template_utils").qwen3_5_template
        xml = (
            "<tool_call>\n<function=add>\n<parameter=a>\n4\n</parameter>\n<parameter=b>\n5\n</parameter>\n</function>\n"
        )
        [own] = play([f"{xml}</tool_call><|im_end|>", "<tool_call>\nadd</tool_call><|im_end|>", "9<|im_end|>"])
    assert own.calls[0].text == "9"
    assert [each.error for each in own.calls] == [None, "malformed"]


CONTROL = ["<|im_end|>", "<|im_start|>", "</s>", "<|im_", "end|>", "assistant\n", " ", "\n", "é", "{{ 1 }}", "a"]


@given(st.lists(st.sampled_from(CONTROL), max_size=8).map("".join), st.sampled_from(["tool", "user"]))
def test_control_tokens_in_a_result_stay_text_also_once_history_is_rewritten(text, role):
    codec, builder = qwen3()
    reply = codec.tokenizer.encode("<think>\nhm\n</think>\n\nok<|im_end|>", add_special_tokens=False)
    turn = Turn.of(codec.reader.read([], reply).unsplit_message)
    context = builder.first(Conversation((Turn("user", "Hi."),), "dialogue"))
    for answer in (Turn(role, f"[{text}]"), Turn("user", "Again.")):
        context = builder.following(context, reply, turn, [answer])
        special = [token for token in context.tokens if token in codec.tokenizer.added_tokens_decoder]
        assert len(special) == 2 * len(context.conversation.turns) + 1
        assert f"[{text}]" in codec.tokenizer.decode(context.tokens)


@cache
def qwen3():
    codec = codec_for(trl_template("qwen3"))
    return codec, ContextBuilder(codec)


@pytest.mark.parametrize(
    ("settings", "turns", "calls", "reason"),
    [({"max_turns": 2}, 2, 1, "max_turns"), ({"max_seq_len": 640}, 3, 2, "max_seq_len")],
)
def test_limits_cut_a_sample_off_after_a_turn_of_the_policy(settings, turns, calls, reason):
    with scripted(tools=add, **settings) as play:
        [own] = play([ADD + "</s>"] * 5)
    assert (len(own.turn_lengths), len(own.calls), own.cut_off, own.ended) == (turns, calls, reason, False)
    assert own.messages[-1]["role"] == "assistant" and len(own.rows[0].tokens) <= settings.get("max_seq_len", 3000)
