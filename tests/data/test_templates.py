"""What is trained is what generation would see. The reference is `apply_chat_template`, on real templates."""

import json
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from coati import UserError
from coati.config.data import PreviewConfig
from coati.data import Codec, Record, as_answer, as_pairs, as_prompt, encode_answers, encode_preferences, encode_prompts
from coati.embedded.tokenizer import built_in_tokenizer
from coati.rewards import final_number
from tests.support.files import read
from tests.support.templates import codec_for, trained_turns, trl_template

DEEPSEEK = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# A template: what ends an answer, and what ends a call.
ENDS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_vl"), ("<|im_end|>",) * 2),
    **dict.fromkeys(("qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "smollm2"), ("<|im_end|>",) * 2),
    **dict.fromkeys(("lfm2", "lfm2_2_5_v3", "nemotron_3_nano", "phi4"), ("<|im_end|>",) * 2),
    **dict.fromkeys(("deepseek_r1_distill", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash"), (DEEPSEEK,) * 2),
    **dict.fromkeys(("mistral", "mistral_medium_3_5", "mistral_large_4", "olmo3_think"), ("</s>",) * 2),
    **dict.fromkeys(("llama3", "llama3_1", "llama3_1_v2", "llama3_2"), ("<|eot_id|>",) * 2),
    **dict.fromkeys(("gemma", "gemma3"), ("<end_of_turn>",) * 2),
    **dict.fromkeys(("gemma4", "gemma4_v7", "gemma4_v10"), ("<turn|>", "<|tool_response>")),
    **dict.fromkeys(("glm4moe", "glm4_7"), ("<|user|>", "<|observation|>")),
    "gptoss": ("<|return|>", "<|call|>"),
    "phi3": ("<|end|>",) * 2,
    "smolvlm_v2": ("<end_of_utterance>",) * 2,
}
# These close an empty thought in their generation prompt, unless this switch is on.
SWITCHES = {"deepseekv3_v5": "thinking"} | dict.fromkeys(
    ("qwen3_5_nothink", "gemma4_v7", "gemma4_v10"), "enable_thinking"
)
TURNS = (
    "{% for m in messages %}<|go|>{{ m.role }}:{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant:{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, thought=None, **more):
    return {"role": "assistant", "content": text, **({"reasoning_content": thought} if thought else {}), **more}


def call(city):
    return {"type": "function", "id": "abcdefghi", "function": {"name": "forecast", "arguments": {"city": city}}}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Tomorrow's sky.", "parameters": CITY}}]
RESULT = {"role": "tool", "content": "drizzle", "name": "forecast", "tool_call_id": "abcdefghi"}
DIALOGUES = {
    "answers": [user("Twice 6?"), assistant("Twelve."), user("And 7?"), assistant("Fourteen.")],
    "reasoning": [user("Twice 6?"), assistant("Twelve.", "6 and 6"), user("And 7?"), assistant("Fourteen.", "7 and 7")],
    "tools": [
        *(user("Rain?"), assistant("", "I should look", tool_calls=[call("Oslo")]), RESULT),
        *(assistant("A little.", "Not much then"), user("Thanks."), assistant("Gladly.")),
    ],
}


def answer_of(messages, **columns):
    return as_answer(Record({"messages": messages, **columns}, "here"))


def turns_of(codec, row):
    """What each trained turn is given and writes, as text."""
    rows = codec.answers(as_answer(Record(row, "here")))
    return [(codec.tokenizer.decode(context), text) for context, text in trained_turns(codec, rows)]


def with_options(template, **flags):
    return codec_for(template, PreviewConfig(file="rows", **flags))


def as_json_arguments(message):
    calls = [c | {"function": c["function"] | {"arguments": '{"city": "Oslo"}'}} for c in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


@pytest.mark.parametrize("name", ENDS)
def test_each_turn_is_trained_after_its_generation_prompt_with_reasoning_calls_and_end(name):
    for kind, messages in DIALOGUES.items():
        codec, tools = codec_for(trl_template(name)), TOOLS if kind == "tools" else None
        conversation = answer_of(messages, tools=tools)
        codec.choose_template("auto", [conversation])
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, (context, text) in zip(answers, trained_turns(codec, codec.answers(conversation)), strict=True):
            message, earlier = messages[index], messages[:index]
            thought, end = message.get("reasoning_content", ""), ENDS[name]["tool_calls" in message]
            switch = {SWITCHES[name]: True} if thought and name in SWITCHES else {}
            if name.startswith("deepseekv3"):
                earlier = list(map(as_json_arguments, earlier))
                switch = {} if earlier[-1] is RESULT else switch  # no thought is closed there
            if name == "gptoss":  # older releases of transformers do not give the thought this template's name
                earlier = [
                    turn | {"thinking": turn["reasoning_content"]} if "reasoning_content" in turn else turn
                    for turn in earlier
                ]
            if name.startswith("gemma4") and earlier[-1] is RESULT:
                switch = {}
            wanted = codec.tokenizer.apply_chat_template(earlier, tools, add_generation_prompt=True, **switch)
            assert context == wanted["input_ids"]
            parts = [thought, message["content"], *["forecast", "Oslo"] * ("tool_calls" in message)]
            places = [text.index(part) for part in parts if part]
            assert places == sorted(places) and all(text.count(part) == 1 for part in (*filter(None, parts), end))
            assert text.endswith(end) and codec.tokenizer.convert_tokens_to_ids(end) in codec.stop_tokens
            assert not any(other["content"] in text for other in messages if other["role"] != "assistant")
            seen = codec.tokenizer.decode(context)
            assert ("Tomorrow's sky." in seen) == bool(tools) and ("drizzle" in seen) == (RESULT in messages[:index])


@pytest.mark.parametrize(
    ("name", "answer", "wanted"),
    [
        ("deepseek_r1_distill", assistant("<think>\nHm\n</think>\n\nYes"), f"Hm\n</think>\n\nYes{DEEPSEEK}"),
        ("deepseek_r1_distill", assistant("Hm\n</think>\nYes"), f"Hm\n</think>\nYes{DEEPSEEK}"),
        ("deepseek_r1_distill", assistant("<b>Yes"), f"\n</think>\n\n<b>Yes{DEEPSEEK}"),
        ("deepseek_r1_distill", assistant("Yes", "Yes"), f"Yes\n</think>\n\nYes{DEEPSEEK}"),
        ("deepseekv4_1_flash", assistant("<think>Hm</think>Yes"), f"Hm</think>Yes{DEEPSEEK}"),
        ("qwen3_5_nothink", assistant("<think>\nHm\n</think>\n\nYes"), "Hm\n</think>\n\nYes<|im_end|>"),
        ("qwen3_5_nothink", assistant("<think>\n\n</think>\n\nYes"), "Yes<|im_end|>"),
        ("qwen2_5", assistant("<think>Hm</think> Yes"), "<think>Hm</think> Yes<|im_end|>"),
        ("qwen3", assistant("Yes", thinking="Hm"), "<think>\nHm\n</think>\n\nYes<|im_end|>"),
        ("gemma4", assistant("Yes", "Hm"), "<|channel>thought\nHm\n<channel|>Yes<turn|>"),
        ("glm4_7", assistant("Yes"), "</think>Yes<|user|>"),
        ("smolvlm", assistant("Yes"), " Yes<end_of_utterance>"),
    ],
)
def test_a_thought_is_opened_and_closed_once(name, answer, wanted):
    [(context, text)] = turns_of(codec_for(trl_template(name)), {"messages": [user("Is it?"), answer]})
    assert text == wanted and "Is it?" in context


def test_a_switch_that_the_user_has_set_stays_and_training_starts_where_the_texts_part():
    codec = with_options(trl_template("qwen3_5_think"), chat_template_kwargs={"enable_thinking": False})
    [(context, text)] = turns_of(codec, {"messages": [user("Is it?"), assistant("Yes", "Hm")]})
    assert context.endswith("assistant\n<think>\n") and text == "Hm\n</think>\n\nYes<|im_end|>"


@pytest.mark.parametrize(("name", "count"), [("qwen2_5", 1), ("qwen3", 2), ("gptoss", 2)])
def test_a_dialogue_becomes_several_rows_only_where_history_is_rewritten(name, count, messages):
    [rows] = encode_answers(read([{"messages": DIALOGUES["answers"]}]), codec_for(trl_template(name)), 999, "--dataset")
    assert len(rows) == count and ("1 become several sequences" in messages.text) == (count > 1)


def test_rows_past_the_limit_are_left_out_and_counted(messages):
    codec, chat = codec_for(trl_template("qwen3")), answer_of(DIALOGUES["reasoning"])
    first, _ = codec.answers(chat)
    [[row]] = encode_answers([chat], codec, len(first.tokens), "--dataset")
    assert row.tokens == first.tokens and "1 cut at" in messages.text


def test_a_side_has_a_row_for_each_turn_where_history_is_rewritten(messages):
    codec, good = codec_for(trl_template("qwen3")), DIALOGUES["reasoning"]
    pairs = read([{"chosen": good, "rejected": [good[0], assistant("Ten.", "5 and 5"), *good[2:]]}], as_pairs)
    [sides] = encode_preferences(pairs, codec, 999, "--dataset")
    for rows, side in zip(sides, pairs[0], strict=True):
        assert len(rows) == 2 and trained_turns(codec, rows) == trained_turns(codec, codec.answers(side))
    (context, chosen), (same, rejected) = (trained_turns(codec, rows)[0] for rows in sides)
    assert context == same and "6 and 6" in chosen and "5 and 5" in rejected
    assert "1 become several sequences" in messages.text


def test_what_a_template_cannot_write_is_counted(messages):
    twice = [user("Rain?"), assistant("", tool_calls=[call("Oslo"), call("Rome")])]
    rows = read([{"messages": chat, "tools": TOOLS} for chat in (twice, DIALOGUES["tools"])])
    assert len(encode_answers(rows, codec_for(trl_template("gptoss")), 9999, "--dataset")) == 1
    chatty = [user("Rain?"), assistant("One moment.", "Hm", tool_calls=[call("Oslo")])]
    encode_answers([answer_of(chatty), answer_of(DIALOGUES["reasoning"])], codec_for(trl_template("llama3_1")), 999, "")
    greeted = answer_of([assistant("Hello."), user("Hi."), assistant("Yes?")])
    encode_answers([greeted], codec_for(trl_template("qwen3_5_think")), 999, "--dataset")
    for note in ("only one of a turn's tool calls", "text beside a tool call", "has no place", "so it is only read"):
        assert note in messages.text


def test_a_template_without_tools_gets_the_common_form_and_keeps_it(tmp_path):
    chat = [
        user("Rain?"),
        assistant("Wait.", tool_calls=[call("Oslo"), call("Rome")]),
        RESULT,
        RESULT,
        assistant("No."),
    ]
    codec, conversation = codec_for(TURNS), answer_of(chat, tools=TOOLS)
    plain = codec.tokenizer.apply_chat_template(DIALOGUES["answers"])
    codec.choose_template("auto", [conversation])
    codec.tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    [row] = codec.answers(conversation)
    assert row.tokens == saved.apply_chat_template(chat, TOOLS)["input_ids"]
    assert saved.apply_chat_template(DIALOGUES["answers"]) == plain
    results = "\n".join(["<tool_response>\ndrizzle\n</tool_response>"] * 2)
    assert saved.decode(row.tokens).endswith(f"<|stop|><|go|>user:{results}<|stop|><|go|>assistant:No.<|stop|>")

    (prompt, text), _ = trained_turns(codec, [row])
    reply = saved(text, add_special_tokens=False)["input_ids"]
    calls = [{"type": "function", "function": call(city)["function"]} for city in ("Oslo", "Rome")]
    assert codec.reader.read(prompt, reply, TOOLS).unsplit_message == assistant("Wait.", tool_calls=calls)
    assert codec.reader.read(prompt, reply).unsplit_message == assistant(text.removesuffix("<|stop|>"))
    broken = '<tool_call>{"name": 1}</tool_call><tool_call>[</tool_call>'
    assert codec.reader.read(prompt, saved(broken)["input_ids"], TOOLS).unsplit_message == assistant(broken)

    later = Codec(saved, frozenset())
    later.choose_template("auto", [conversation])
    assert saved.chat_template == codec.tokenizer.chat_template


def test_tool_rows_give_a_tokenizer_without_a_template_one_with_tools():
    codec, chat = codec_for(""), DIALOGUES["tools"]
    codec.choose_template("auto", iter([answer_of(chat, tools=TOOLS)]))
    text = codec.tokenizer.apply_chat_template(chat, TOOLS, tokenize=False)
    assert all(part in text for part in ("Tomorrow's sky.", '{"city": "Oslo"}', "drizzle"))
    codec.choose_template("none", [])
    with pytest.raises(UserError, match="tools need a chat template"):
        encode_answers([answer_of(chat)], codec, 999, "--dataset")


def test_template_variables_come_from_the_row_then_the_flag_then_the_model(tmp_path, messages):
    codec = with_options("{{ a }} {{ b }} {{ c }}" + TURNS, chat_template_kwargs='{"a": 1, "b": 1, "c": 1, "d": 1}')
    codec.choose_template("auto", [])
    codec.tokenizer.save_pretrained(tmp_path)
    assert "sets 'd', which no chat template" in messages.text and "sets 'a'" not in messages.text
    config = PreviewConfig(file="rows", chat_template_kwargs={"b": 2, "c": 2})
    later = Codec(AutoTokenizer.from_pretrained(tmp_path), frozenset(), options=config)
    rows = read([{"prompt": "Q", "chat_template_kwargs": '{"c": 3, "b": null}'}], as_prompt)
    assert later.tokenizer.decode(encode_prompts(rows, later, 99, "")[0].tokens).startswith("1 2 3")
    assert json.loads(config.chat_template_kwargs) == {"b": 2, "c": 2}
    versions = [with_options(TURNS, data_version=version).identity() for version in (1, 2)]
    assert len({*versions, with_options(TURNS, chat_template_kwargs={"a": 1}).identity()}) == 3


@pytest.mark.parametrize("value", ["{a: 1}", "[1]", {"chat_template": "{{ 1 }}"}, {"a": object()}])
def test_bad_template_variables_are_refused(value):
    with pytest.raises(UserError, match=r"^chat_template_kwargs .*like this"):
        PreviewConfig(file="rows", chat_template_kwargs=value)
    with pytest.raises(UserError, match=r"^here: 'chat_template_kwargs' "):
        as_prompt(Record({"prompt": "Q", "chat_template_kwargs": value}, "here"))


def spaced_tokenizer():
    """As SentencePiece does, it puts a space before a text, and takes one off when it decodes."""
    entries = ["</s>", *"\u2581\n0.Aaeilmnorst", "\u2581o"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(entries)}, [("\u2581", "o")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize("load", [spaced_tokenizer, lambda: AutoTokenizer.from_pretrained("distilbert/distilgpt2")])
def test_a_prompt_keeps_its_own_tokens_where_one_would_span_into_the_answer(load):
    tokenizer = load()
    codec = Codec(tokenizer, frozenset([tokenizer.eos_token_id]))
    [row] = codec.answers(as_answer(Record({"prompt": "Animal is ", "completion": "otter"}, "here")))
    prompt, reply = row.tokens[: row.trained[0]], row.tokens[row.trained[0] :]
    assert prompt == tokenizer("Animal is ")["input_ids"] and codec.reader.read(prompt, reply).text == "otter"
    assert tokenizer.decode(row.tokens) == "Animal is otter" + tokenizer.eos_token


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "gptoss", "mistral_medium_3_5"])
@pytest.mark.parametrize("prefill", ["Step one:", "Step one: "])
def test_a_prefill_is_continued_in_rl_in_sft_and_by_the_reward_model(name, prefill):
    codec, chat = codec_for(trl_template(name)), [user("Twice 6?"), assistant(prefill)]
    tokenizer, whole = codec.tokenizer, [chat[0], assistant("Step one: add")]
    [prompt] = encode_prompts(read([{"prompt": chat}], as_prompt), codec, 9999, "--prompt_dataset")
    assert prompt.tokens == tokenizer.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    rest = "add" if tokenizer.decode(prompt.tokens).endswith(" ") else " add"
    reply = tokenizer(rest + ENDS[name][0], add_special_tokens=False)["input_ids"]
    for said in (codec.reader.read(prompt.tokens, reply).text, codec.reader.read(prompt.tokens, reply).unsplit_message):
        assert codec.whole(prompt.seen.answered(said)) == tokenizer.apply_chat_template(whole)["input_ids"]
    [[row]] = encode_answers(read([{"prompt": chat, "completion": "Step one: add"[len(prefill) :]}]), codec, 9999, "")
    assert row.tokens == prompt.tokens + reply and row.trained[0] == len(prompt.tokens)
    assert as_prompt(Record({"messages": chat}, "here")).conversation.messages == chat[:1]


@pytest.mark.parametrize("name", ["qwen3_5_think", "llama3_1", "gemma3", "mistral", "deepseek_r1_distill", "smollm2"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_templated_prompt_is_not_templated_again(name, system):
    codec = codec_for(trl_template(name))
    text = codec.tokenizer.apply_chat_template([*system, user("Is it?")], add_generation_prompt=True, tokenize=False)
    for written in (text, text.removeprefix("<s>")):
        prompt = as_prompt(Record({"prompt": written}, "here")).conversation
        assert codec.tokenizer.decode(codec.prompt(prompt)) == text
        assert turns_of(codec, {"prompt": written, "completion": "Yes"}) == [(text, "Yes" + ENDS[name][0])]
    about = f"What does {codec.template.header} mean?"
    wanted = codec.tokenizer.apply_chat_template([user(about)], add_generation_prompt=True, tokenize=False)
    assert codec.tokenizer.decode(codec.prompt(as_prompt(Record({"prompt": about}, "here")).conversation)) == wanted


@pytest.mark.parametrize(("keep", "wanted"), [(False, "314"), (True, "<|go|>31<|go|>4")])
def test_rewards_can_see_special_tokens_but_never_the_end(keep, wanted):
    codec = with_options(TURNS, keep_special_tokens=keep)
    prompt = codec.tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True)["input_ids"]
    reply = codec.tokenizer("<|go|>31<|go|>4<|stop|>", add_special_tokens=False)["input_ids"]
    assert codec.reader.read(prompt, reply).text == wanted


@pytest.mark.parametrize("are_special", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "wanted", "reward"),
    [
        ("deepseek_r1_distill", "It is 12", assistant("", "It is 12"), 0),
        ("deepseek_r1_distill", "1</think>2", assistant("1</think>2"), 0),
        ("deepseek_r1_distill", "3<s></think>12", assistant("3</think>12"), 1),
        ("qwen3", "<think>It is 12", assistant("<think>It is 12"), 0),
    ],
)
def test_a_thought_never_passes_for_the_answer(name, text, wanted, reward, are_special):
    codec = codec_for(trl_template(name))
    codec.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=are_special)
    prompt = codec.tokenizer.apply_chat_template([user("Twice 6?")], add_generation_prompt=True)["input_ids"]
    reply = codec.tokenizer(text, add_special_tokens=False)["input_ids"]
    message = codec.reader.read(prompt, reply).unsplit_message
    assert message == wanted and codec.reader.read(prompt, reply).text == text.replace("<s>", "")
    assert final_number(prompts=[[user("Twice 6?")]], completions=[[message]], answer=["12"]) == [reward]


def test_a_reward_model_reads_a_reply_as_it_read_its_training_rows():
    codec = codec_for(trl_template("smolvlm"))
    asked, answered = as_prompt(Record({"prompt": "Q"}, "here")).conversation, answer_of([user("Q"), assistant("A")])
    [row] = codec.answers(answered)
    text = codec.reader.read(row.tokens[: row.trained[0]], row.tokens[row.trained[0] :]).text
    assert codec.whole(asked.answered(text)) == codec.whole(answered)


RESPONSES = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            **{"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}
CALLED = f"<tool_call>\n{json.dumps(call('Oslo')['function'])}\n</tool_call>"


@pytest.mark.parametrize(
    ("prefill", "text", "wanted"),
    [
        ([], "Hm\n</think>\n\nYes<|im_end|>", assistant("Yes", "Hm")),
        ([], "Hm, and", assistant("", "Hm, and")),
        (
            [],
            f"Hm</think>{CALLED}",
            assistant("", "Hm", tool_calls=[{"type": "function", "function": call("Oslo")["function"]}]),
        ),
        ([], "Hm</think><tool_call>{</tool_call>", assistant("<tool_call>{</tool_call>", "Hm")),
        ([assistant("It is", "Hm")], " so.<|im_end|>", assistant(" so.")),
        ([assistant("It is ", "Hm")], "so.<|im_end|>", assistant("so.")),
    ],
)
def test_reasoning_and_calls_come_apart_where_the_tokenizer_can_parse_them(prefill, text, wanted):
    codec = codec_for(trl_template("qwen3_thinking_2507"))
    codec.tokenizer.response_template = RESPONSES
    prompt = codec.prompt(as_prompt(Record({"prompt": [user("Is it?"), *prefill]}, "here")).conversation)
    assert (
        codec.reader.read(prompt, codec.tokenizer(text, add_special_tokens=False)["input_ids"]).unsplit_message
        == wanted
    )


def test_a_known_stop_token_is_preferred_as_the_end_of_a_turn():
    tokenizer = built_in_tokenizer()
    tokenizer.add_tokens(["<|go|>", "<|stop|>"], special_tokens=True)
    tokenizer.chat_template = TURNS.replace("<|stop|>", "<|stop|></s>\n")
    codec = Codec(tokenizer, frozenset([tokenizer.eos_token_id]))
    assert turns_of(codec, {"prompt": "Q", "completion": "A"})[0][1] == "A<|stop|></s>"
    assert codec.stop_tokens == {tokenizer.eos_token_id}


WORDS = st.sampled_from(
    ["", " ", "a", "<think>", "</think>", "<think>a</think>b", "\ud800", "{}", "[1]", "text", "thinking"]
)
KEYS = st.sampled_from(["type", "text", "thinking", "name", "arguments", "function", "id"])
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(0, 1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "assistant", "tool"]), "content": WORDS | VALUES},
    optional={"thinking": WORDS | VALUES, "tool_calls": st.just([call("Oslo")]) | VALUES, "name": VALUES},
)


@settings(max_examples=150)
@given(
    st.lists(MESSAGES, max_size=3), VALUES, st.sampled_from(["qwen3_5_nothink", "gemma4_v7", "deepseekv3", "smolvlm"])
)
def test_any_messages_are_trained_or_refused_with_a_reason(messages, tools, name):
    codec = shared_codec(name)
    with suppress(UserError):
        rows = read([{"messages": [*messages, assistant("Yes")], "tools": tools}])
        [sequences] = encode_answers(list(rows), codec, 9999, "--dataset")
        assert all(row.tokens[-1] in codec.stop_tokens for row in sequences)


@cache
def shared_codec(name):
    return codec_for(trl_template(name))
