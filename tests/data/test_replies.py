"""A reply is read as the inverse of its chat template. The references are trl's templates and transformers."""

import json
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from coati import UserError
from coati.data import Codec, Record, as_answer, as_prompt
from coati.data.replies import answer_in, parser
from coati.migration import Rules
from tests.support.templates import codec_for, is_readable, trained_turns, trl_template, trl_templates

ARGUMENTS = {"text": '  say "é"\n{k:None}, x=1\n', "digits": "7", "empty": "", "count": -3, "share": 1e-07}
ARGUMENTS |= {"flag": False, "items": [1, "x", None], "options": {"my-key": None, "on": [True]}, "limit": None}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {key: {"type": TYPES.get(type(value), "integer"), "description": key} for key, value in ARGUMENTS.items()}
PROPERTIES["limit"]["nullable"] = True
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Look.", "parameters": PARAMETERS}}]
ASK = {"role": "user", "content": "How many?"}
RESULT = {"role": "tool", "content": "12", "name": "look_up", "tool_call_id": "abcdefghi"}

# One template of each form of thought and of call.
FAMILIES = ["qwen3", "qwen3_5_think", "glm4_7", "llama3_1", "mistral_medium_3_5", "gptoss", "gemma4_v10", "deepseekv3"]
FAMILIES += ["deepseekv3_v5", "deepseekv4_1_flash", "muse_spark", "inkling", "olmo3_instruct", "lfm2_2_5_v4", "smollm2"]
FAMILIES = list(filter(is_readable, FAMILIES))


def call(**arguments):
    return {"type": "function", "id": "abcdefghi", "function": {"name": "look_up", "arguments": arguments}}


def assistant(content="", reasoning="", *calls):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": list(calls)}


def parts_of(message):
    """As JSON, `False` differs from 0 and "7" from 7."""
    calls = json.dumps([each["function"] for each in message.get("tool_calls", ())], sort_keys=True)
    return message.get("content", ""), message.get("reasoning_content", ""), calls


@cache
def codec_of(name):
    codec = codec_for(trl_template(name))
    codec.enable_tools()
    return codec


def written(codec, *messages):
    """The prompt's and the reply's tokens of the last message, as SFT trains it."""
    rows = codec.answers(as_answer(Record({"messages": [ASK, *messages], "tools": TOOLS}, "here")))
    prompt, _ = trained_turns(codec, rows)[-1]
    return prompt, rows[-1].tokens[len(prompt) :]


def reading(codec, *texts, tools=TOOLS, prefill=()):
    """Each text is tokenized on its own, so that two of them can spell a token."""
    prompt = codec.prompt(as_prompt(Record({"prompt": [ASK, *prefill], "tools": tools}, "here")).conversation)
    reply = [token for text in texts for token in codec.tokenizer.encode(text, add_special_tokens=False)]
    return codec.reader.read(prompt, reply, tools)


@pytest.mark.parametrize("name", trl_templates())
def test_what_a_template_writes_is_read_back_here_and_by_transformers_from_the_export(name):
    codec = codec_for(trl_template(name))
    codec.enable_tools()
    if not is_readable(name):
        with pytest.raises(UserError, match=r"needs transformers 5\.24"):
            codec.reader.require_readable_calls()
        return
    codec.reader.require_readable_calls()
    codec.reader.save_response_template()
    # This template writes a string between double quotes without escaping those inside it.
    typed = ARGUMENTS | ({"text": "say é\n"} if name == "lfm2_2_5_vl_v2" else {})
    # `transformers` cannot read these templates' Python literals, raw line breaks, or keys with a hyphen.
    served = typed | (
        {"text": "é", "items": [1], "options": {"k": 1}} if name.startswith(("lfm2_2_5", "gemma4", "diffusion")) else {}
    )
    served = {key: value for key, value in served.items() if value is not None or "gemma" not in name}
    served = {key: value for key, value in served.items() if key not in ("items", "options") or "coder_v2" not in name}
    remark = "" if name.startswith("muse_glimmer") else "Let me see."  # that template leaves it out
    called = assistant("", "", call(count=1))
    dialogues = [
        [assistant("Twelve.")],
        [assistant("Twelve.\n\nNo more.", "6 and 6,\nso 12")],
        [assistant("", "", call(**served))],
        [assistant("", "I should look", call())],
        [called, RESULT, assistant("Twelve.", "It says 12")],
        [called, RESULT, assistant("", "", call(count=2))],
    ]
    several = [assistant(remark, "Both", call(count=1), call(), call(digits="2"))]
    if name.startswith(("gptoss", "llama3_1", "llama3_2")) and "v2" not in name:  # they write one call in a turn
        with pytest.raises(TemplateError):
            written(codec, *several)
    else:
        dialogues.append(several)
    for messages in dialogues:
        prompt, reply = written(codec, *messages)
        got = codec.reader.read(prompt, reply, TOOLS)
        assert parts_of(got.message) == parts_of(messages[-1]) and not got.has_malformed_call
        assert parts_of(codec.tokenizer.parse_response(reply, prefix=prompt, tools=TOOLS)) == parts_of(messages[-1])
    hard = assistant("", "", call(**typed))
    assert parts_of(codec.reader.read(*written(codec, hard), TOOLS).message) == parts_of(hard)


WORDS = st.text("ab1 \n\"'\\{}[](),:=<>é", max_size=12)
SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e9, 1e9) | st.text("ab 1", max_size=3)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner), max_leaves=4
)
CALLS = st.fixed_dictionaries(
    {},
    optional={
        "text": WORDS,
        "count": st.integers(-99, 99),
        "flag": st.booleans(),
        "items": st.lists(VALUES, max_size=2),
    },
)


@settings(max_examples=200, deadline=None)
@given(st.sampled_from(FAMILIES), WORDS.map(str.strip), st.lists(CALLS, min_size=1, max_size=2))
def test_any_arguments_come_back_with_their_types(name, thought, calls):
    calls = calls[:1] if name in ("gptoss", "llama3_1") else calls
    codec, message = codec_of(name), assistant("", thought, *(call(**arguments) for arguments in calls))
    assert parts_of(codec.reader.read(*written(codec, message), TOOLS).message) == parts_of(message)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_that_is_cut_off_or_lacks_a_token_never_gives_a_thought_as_its_answer_or_half_a_call(name):
    codec, message = codec_of(name), assistant("", "Maybe 3", call(digits="45", count=67))
    prompt, reply = written(codec, message)
    for end in range(len(reply)):
        got = codec.reader.read(prompt, reply[:end], TOOLS)
        assert "Maybe" not in got.content and parts_of(got.message)[2] in ("[]", parts_of(message)[2])
        got = codec.reader.read(prompt, reply[:end] + reply[end + 1 :], TOOLS)
        assert all(len(each["function"]["arguments"]) == 2 for each in got.tool_calls)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("gptoss", "muse_spark", "inkling")])
def test_a_call_inside_a_thought_is_a_part_of_the_thought(name):
    codec = codec_of(name)
    _, reply = written(codec, assistant("", "", call(text="glue")))
    weighed = codec.tokenizer.decode(reply[:-1]).rpartition("</think>")[2].strip()
    for message in (
        assistant("", f"Not {weighed} here.", call(text="nails")),
        assistant("No.", f"Not {weighed} here."),
    ):
        got = codec.reader.read(*written(codec, message), TOOLS)
        assert parts_of(got.message) == parts_of(message) and not got.has_malformed_call


def tagged(body):
    return f"<tool_call>\n{body if isinstance(body, str) else json.dumps(body)}\n</tool_call>"


FUNCTION = call(count=2)["function"]


@pytest.mark.parametrize(
    "spelling",
    [
        {"name": "look_up", "parameters": {"count": 2}},
        {"name": "look_up", "args": {"count": 2}},
        {"name": "look_up", "arguments": '{"count": 2}'},
        {"arguments": {"count": 2}, "name": "look_up", "id": 7, "why": "to know"},
        {"type": "function", "function": FUNCTION},
        [FUNCTION],
    ],
)
def test_each_spelling_of_a_call_in_a_row_is_a_call_in_a_reply_too(spelling):
    row = as_answer(Record({"messages": [ASK, {"role": "assistant", "tool_calls": spelling}]}, "here"))
    assert [each["function"] for each in row.turns[-1].tool_calls] == [FUNCTION]
    texts = {name: tagged(spelling) for name in ("qwen2_5", "smollm2", "qwen3_coder")}
    texts |= {} if isinstance(spelling, list) else {"llama3_1": json.dumps(spelling)}
    for name, text in texts.items():
        assert [each["function"] for each in reading(codec_of(name), text, "</s>").tool_calls] == [FUNCTION]


@pytest.mark.parametrize("spelling", [{"name": "look_up", "count": 2}, {"name": "look_up", "input": {"count": 2}}])
def test_a_row_whose_call_would_lose_its_arguments_is_refused(spelling):
    messages = {"messages": [ASK, {"role": "assistant", "tool_calls": [spelling]}]}
    with pytest.raises(UserError, match=r"which would be lost. Put its arguments under 'arguments'"):
        as_answer(Record(messages, "here"))
    lenient = Record(messages, "here", rules=Rules(2))
    assert as_answer(lenient).turns[-1].tool_calls[0]["function"]["arguments"] == {}


XML = "<tool_call>\n<function=look_up>\n{}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", tagged({"name": "look_up", "count": 2})),
        ("qwen2_5", tagged({"name": "look_up", "input": {"count": 2}})),
        ("qwen2_5", tagged({"name": "look_up", "arguments": {"text": "a"}, "count": 2})),
        ("qwen2_5", tagged({"name": "look_up", "arguments": {"text": "a"}, "parameters": {"count": 2}})),
        ("qwen2_5", tagged({"name": "look_up", "arguments": [2]})),
        ("qwen2_5", tagged("[]")),
        ("qwen2_5", tagged("[" * 5000)),
        ("qwen3_coder", XML.format("<parameter=text>\na\n<parameter=count>\n2\n</parameter>")),
        ("qwen3_coder", XML.format("<parameter=count>\n1\n</parameter>\n<parameter=count>\n2\n</parameter>")),
        ("qwen3_coder", XML.format('{"count": 2}')),
        ("qwen3_coder", "<function=look_up>\n</function>"),
        ("glm4moe", '<tool_call>look_up{"count": 2}</tool_call>'),
        ("glm4moe", "<tool_call>look_up<arg_key>count</arg_key></tool_call>"),
        ("olmo3_instruct", "<function_calls>look_up(2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>look_up</function_calls>"),
        ("llama3_1", "<|python_tag|>print(2)"),
        ("llama3_1", '{"name": "look_up", "count": 2}'),
        ("mistral_medium_3_5", '[TOOL_CALLS]look_up{"count": 2}'),
        ("deepseekv3_v2", "<\uff5ctool\u2581calls\u2581begin\uff5c>look_up"),
    ],
    ids=lambda value: value[:30],
)
def test_a_call_that_cannot_be_read_whole_is_malformed(name, text):
    got = reading(codec_of(name), text, "</s>")
    assert got.has_malformed_call and not got.tool_calls


def test_a_malformed_call_stays_in_the_content_and_the_others_are_read():
    got = reading(codec_of("qwen2_5"), tagged("{") + tagged(FUNCTION), "<|im_end|>")
    assert (got.content, len(got.tool_calls), got.has_malformed_call) == (tagged("{"), 1, True)


def test_json_that_is_no_call_and_any_call_without_tools_are_the_answer():
    for text, tools in (('{"name": "Ada", "age": 36}', TOOLS), ('{"name": "look_up", "parameters": {}}', ())):
        got = reading(codec_of("llama3_1"), text, "<|eot_id|>", tools=tools)
        assert got.message == {"role": "assistant", "content": text} and not got.has_malformed_call
    text = "[TOOL_CALLS]look_up[ARGS]{}"  # these marks are special tokens
    assert reading(codec_of("mistral_medium_3_5"), text, "</s>", tools=()).text == text


def test_a_special_token_that_the_model_spells_marks_nothing():
    got = reading(codec_of("mistral_medium_3_5"), "[TOOL_", "CALLS]look_up[AR", "GS]{}<", "/s>", "</s>")
    assert got.content == "[TOOL_CALLS]look_up[ARGS]{}</s>" and not got.tool_calls and not got.has_malformed_call
    got = reading(codec_of("qwen2_5"), '<tool_call>{"name": "f", "arguments": {"a": "<|im_', 'end|>"}}</tool_call>')
    assert got.tool_calls[0]["function"]["arguments"] == {"a": "<|im_end|>"}


ANALYSIS = "<|channel|>analysis<|message|>Maybe 3<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "wanted", "shown"),
    [
        (
            f"{ANALYSIS}<|channel|>final<|message|>12<|return|>",
            assistant("12", "Maybe 3"),
            "<think>\nMaybe 3\n</think>\n\n12",
        ),
        (f"{ANALYSIS}<|channel|>fin", assistant("", "Maybe 3"), "<think>\nMaybe 3"),
        ("<|channel|>final<|message|>12<|return|>", assistant("12"), "12"),
        ("12<|return|>", assistant("12"), "12"),
        (  # as the model itself writes a call, which is not as its template does
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{"count":2}<|call|>',
            assistant("Wait.", "", call(count=2)),
            f"Wait.\n{tagged(FUNCTION)}",
        ),
    ],
)
def test_the_channels_of_gpt_oss_stay_apart(text, wanted, shown):
    got = reading(codec_of("gptoss"), text, tools=())
    assert parts_of(got.message) == parts_of(got.unsplit_message) == parts_of(wanted) and got.text == shown


@pytest.mark.parametrize("name", ["gptoss", "muse_spark", "inkling", "qwen3", "gemma4", "mistral_medium_3_5"])
def test_training_on_a_replys_text_gives_its_tokens_again(name):
    codec = codec_of(name)
    prompt, reply = written(codec, assistant("12", "Maybe 3"))
    assert written(codec, assistant(codec.reader.read(prompt, reply).text)) == (prompt, reply)


@pytest.mark.parametrize(
    ("text", "prompt", "wanted"),
    [
        ("<think>3</think>12", "", "12"),
        ("<thinking>3</thinking>12", "", "12"),
        ("3</think>4</think>12", "", "12"),
        ("1<think>3</think>2", "", "1\n2"),
        ("<think>12", "", ""),
        ("12", "Q <think>\n", ""),
        ("I think 12 ", "Q", "I think 12 "),
    ],
)
def test_the_answer_in_a_text(text, prompt, wanted):
    assert answer_in(text, prompt) == wanted


def test_a_call_before_a_stray_end_of_thought_was_inside_that_thought():
    got = reading(codec_of("qwen2_5"), f"Not {tagged(FUNCTION)}.</think>12<|im_end|>")
    assert parts_of(got.message) == parts_of(assistant("12", f"Not {tagged(FUNCTION)}."))


def template_with(calls, thought="{{ m.content }}"):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|go|>{{ m.role }}:" + thought + "{% if m.tool_calls %}"
        f"{calls}{{% endif %}}<|stop|>{{% endfor %}}{{% if add_generation_prompt %}}<|go|>assistant:{{% endif %}}"
    )


@pytest.mark.parametrize(
    "calls",
    [
        "{% for c in m.tool_calls %}<|act|>{{ c.function | tojson }}<|done|>{% endfor %}",
        "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}",
    ],
)
def test_json_and_thoughts_between_tags_of_an_unknown_template_are_read(calls):
    thought = "{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|say|>{% endif %}{{ m.content }}"
    codec, message = codec_for(template_with(calls, thought)), assistant("Wait.", "Hm", call(**ARGUMENTS), call())
    codec.reader.require_readable_calls()
    assert parts_of(codec.reader.read(*written(codec, message), TOOLS).message) == parts_of(message)


@pytest.mark.parametrize("name", ["mistral_medium_3_5", "gemma4_v10", "llama3_1"])
def test_a_tokenizer_that_adds_a_space_before_a_text_changes_no_argument_and_no_quoted_token(name):
    entries = ["</s>", "\u2581", "\n", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(entries)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", bos_token="<s>")
    tokenizer.add_tokens(list(codec_of(name).tokenizer.get_added_vocab()), special_tokens=True)
    tokenizer.chat_template = trl_template(name)
    codec, message = Codec(tokenizer, frozenset([0])), assistant("", "Hm so", call(text=" a b ", count=2))
    assert parts_of(codec.reader.read(*written(codec, message), TOOLS).message) == parts_of(message)
    prompt = codec.prompt(as_prompt(Record({"prompt": "a</s>b </s>"}, "here")).conversation)
    assert "a</s>b </s>" in tokenizer.decode(prompt) and 0 not in prompt


ODD_CALLS = "{% for c in m.tool_calls %}RUN {{ c.function.name }} ON {{ c.function.arguments | tojson }};{% endfor %}"


def test_an_unknown_form_is_refused_until_the_tokenizer_says_how_to_read_it():
    with pytest.raises(UserError, match=r"writes a call as 'RUN .*cannot be read back.*response_template"):
        codec_for(template_with(ODD_CALLS)).reader.require_readable_calls()
    codec = codec_for(template_with(ODD_CALLS))
    calls = {"open_pattern": r"RUN (?P<name>\w+) ON ", "close": ";", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    own = {"start_anchor": "<|go|>assistant:", "fields": {"tool_calls": calls, "content": {"close": "<|stop|>"}}}
    codec.tokenizer.response_template = own
    codec.reader.require_readable_calls()
    got = reading(codec, '<think>RUN f ON {};</think>RUN look_up ON {"count": 2};<|stop|>')
    assert parts_of(got.message) == parts_of(assistant("", "RUN f ON {};", call(count=2)))
    codec.reader.save_response_template()
    assert codec.tokenizer.response_template is own


def test_the_response_templates_of_trl_are_followed_wherever_it_has_one():
    add_response_schema, tried = pytest.importorskip("trl.chat_template_utils").add_response_schema, 0
    for name in FAMILIES:
        codec = codec_for(trl_template(name))
        with suppress(ValueError):  # it has none for that template
            tried += bool(add_response_schema(codec.tokenizer))
        for message in (assistant("Twelve.", "Hm"), assistant("", "Hm", call(count=2, digits="7", items=[1]))):
            assert parts_of(codec.reader.read(*written(codec, message), TOOLS).message) == parts_of(message)
    assert tried >= 8


def test_the_response_template_of_an_export_changes_no_reading_and_follows_a_later_template(tmp_path):
    codec, text = codec_for(trl_template("qwen3")), "<think>\nHm\n</think>\n\n12"
    codec.reader.save_response_template()
    codec.tokenizer.save_pretrained(tmp_path)
    later = Codec(AutoTokenizer.from_pretrained(tmp_path), codec.stop_tokens)
    assert later.tokenizer.response_template == codec.tokenizer.response_template
    assert reading(later, text, "<|im_end|>").unsplit_message == {"role": "assistant", "content": text}
    later.choose_template("none", [])
    later.reader.save_response_template()
    assert later.tokenizer.response_template is None


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_reads_the_same_however_it_is_streamed(name, size, monkeypatch):
    monkeypatch.setattr(parser, "CHUNK", size)
    codec, calls = codec_of(name), [call(text="a b", items=[1]), call()][: 1 if name in ("gptoss", "llama3_1") else 2]
    for message in (assistant("Twelve.", "6 and 6"), assistant("", "Hm", *calls)):
        assert parts_of(codec.reader.read(*written(codec, message), TOOLS).message) == parts_of(message)


@settings(max_examples=300, deadline=None)
@given(st.sampled_from(FAMILIES), st.data())
def test_any_tokens_are_read_into_text_that_can_be_logged_and_tokenized(name, data):
    codec = codec_of(name)
    prompt, reply = written(codec, assistant("", "Hm", call(count=2, items=[1])))
    pieces = st.tuples(st.integers(0, len(reply)), st.integers(1, 40)).map(lambda at: reply[at[0] : sum(at)])
    noise = st.lists(st.integers(0, len(codec.tokenizer) - 1), max_size=2)
    tokens = [token for piece in data.draw(st.lists(pieces | noise, max_size=6)) for token in piece]
    got = codec.reader.read(prompt, tokens, TOOLS)
    assert json.dumps([got.message, got.unsplit_message, got.text], ensure_ascii=False, allow_nan=False).encode()
