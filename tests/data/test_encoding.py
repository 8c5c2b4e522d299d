import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from coati import UserError
from coati.config.data import DataOptions
from coati.data import (
    Codec,
    Conversation,
    Pair,
    Prompt,
    Turn,
    as_answer,
    as_pairs,
    as_prompt,
    encode,
    encode_answers,
    encode_pairs,
    encode_preferences,
    encode_prompts,
    fingerprint,
    tokenizing,
)
from coati.data import codec as codec_module
from coati.embedded.tokenizer import built_in_tokenizer
from tests.support.files import read
from tests.support.templates import codec_for, trl_template

LLAMA_2_LIKE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' + eos_token }}"
    "{% else %}{{ '[INST] ' + m.content | trim + ' [/INST]' }}{% endif %}{% endfor %}"
)
WITHOUT_EOS = (
    "{% for m in messages %}{{ m.role + '> ' + m.content + '\n' }}{% endfor %}"
    "{{ 'assistant> ' * add_generation_prompt }}"
)


def dialogue(*contents, style="dialogue"):
    return Conversation(tuple(Turn(("user", "assistant")[i % 2], text) for i, text in enumerate(contents)), style)


def codec_with(template=None, tokenizer=None):
    tokenizer = tokenizer or built_in_tokenizer()
    codec = Codec(tokenizer, frozenset([tokenizer.eos_token_id]))
    if template == "built-in":
        codec.choose_template("auto", [dialogue("a")])
    elif template:
        tokenizer.chat_template = template
    return codec


def trained_text(codec, *rows):
    return codec.tokenizer.decode([row.tokens[index] for row in rows for index in row.trained])


@pytest.mark.parametrize(
    ("template", "wanted"),
    [("built-in", "yes</s>no</s>"), (LLAMA_2_LIKE, " yes </s> no </s>"), (WITHOUT_EOS, "yes\n</s>no\n</s>")],
)
def test_only_assistant_turns_and_their_ends_are_trained(template, wanted):
    codec = codec_with(template)
    assert trained_text(codec, *codec.answers(dialogue("say yes or no", "yes", "yes?", "no"))) == wanted


@pytest.mark.parametrize(
    ("weights", "wanted"), [((0, 1), "no</s>"), ((1, 0.0), "yes</s>"), ((None, 1), "yes</s>no</s>")]
)
def test_an_answer_of_weight_0_is_read_but_not_trained(weights, wanted, messages):
    codec, chat = codec_with("built-in"), dialogue("say yes or no", "yes", "yes?", "no")

    def weighted(first, second):
        return {"messages": [m | {"weight": w} for m, w in zip(chat.messages, (0, first, 0, second), strict=True)]}

    [[row]] = encode_answers(read([weighted(*weights), weighted(0, 0)]), codec, 100, "--dataset")
    assert trained_text(codec, row) == wanted and "1 dropped (no answer)" in messages.text
    assert row.tokens == codec.tokenizer.apply_chat_template(chat.messages)["input_ids"][: len(row.tokens)]


@pytest.mark.parametrize(
    ("name", "end"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"), ("distilbert/distilgpt2", "<|endoftext|>")]
)
def test_real_tokenizers_whose_pad_is_eos_or_missing_still_train_eos(name, end):
    codec, chat = codec_with("built-in", AutoTokenizer.from_pretrained(name)), dialogue("Hi", "Hello.", "And?", "Bye.")
    [row] = codec.answers(chat)
    assert codec.whole(chat) == codec.tokenizer.apply_chat_template(chat.messages)["input_ids"]
    assert row.tokens == codec.whole(chat)[: len(row.tokens)]
    assert row.tokens[: row.trained[0]] == codec.prompt(dialogue("Hi"))
    assert trained_text(codec, row) == f"Hello.{end}Bye.{end}"


@pytest.mark.parametrize("template", [None, "built-in", LLAMA_2_LIKE])
def test_there_is_exactly_one_bos(template):
    codec = codec_with(template)
    chats = [
        dialogue("a", "b", "c", "d"),
        dialogue("a", " b", style="plain"),
        Conversation((Turn("assistant", "<s>a"),), "plain"),
    ]
    for chat in chats:
        [row] = codec.answers(chat)
        for tokens in (row.tokens, codec.whole(chat), codec.prompt(chat.with_turns(chat.turns[0]))):
            assert tokens[0] == 0 and tokens.count(0) == 1


def test_plain_rows_give_no_template_and_none_takes_one_away():
    codec, plain = codec_with(), dialogue("My phone", " keeps freezing", style="plain")
    codec.choose_template("auto", [plain])
    assert codec.tokenizer.decode(codec.whole(plain)) == "<s>My phone keeps freezing</s>"
    assert trained_text(codec, *codec.answers(plain)) == " keeps freezing</s>"
    codec = codec_with(LLAMA_2_LIKE)
    codec.choose_template("none", [dialogue("a")])
    assert codec.tokenizer.decode(codec.prompt(dialogue("a", style="plain"))) == "<s>a"


texts = st.text(st.characters(codec="utf-8", exclude_characters="<"), min_size=1, max_size=30).filter(str.strip)


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
def test_the_trained_tokens_spell_the_answers(exchanges):
    codec = codec_with("built-in")
    [row] = codec.answers(dialogue(*(text for exchange in exchanges for text in exchange)))
    assert trained_text(codec, row) == "".join(f"{answer}</s>" for _, answer in exchanges)


@given(st.lists(texts, min_size=1, max_size=5).filter(lambda turns: len(turns) % 2), st.integers(12, 60))
def test_a_long_prompt_loses_its_oldest_text_and_keeps_its_template(turns, limit):
    codec = codec_with("built-in")
    [encoded] = encode_prompts([Prompt(dialogue(*turns), "", {})], codec, limit, "--prompt_dataset")
    text = codec.tokenizer.decode(encoded.tokens)
    assert len(encoded.tokens) <= limit
    assert text.startswith("<s>User:\n") and text.endswith(f"{turns[-1][-1]}\nAssistant:\n")
    assert "".join(turns).endswith("".join(turn.content for turn in encoded.seen.turns))


def test_truncation_never_silently_removes_an_answer(messages):
    chats = [dialogue("a", "b"), dialogue("a" * 30, "b"), dialogue("a", "b" * 30), dialogue("a", " "), dialogue()]
    rows = encode_answers(chats, codec_with("built-in"), 20, "--dataset")
    assert [len(row.trained) for [row] in rows] == [2, 11]
    assert "2 rows kept; 1 dropped (the prompt leaves no room for the answer in --max_len); 2 dropped" in messages.text
    assert "1 cut at --max_len 20" in messages.text
    with pytest.raises(UserError, match=r"no usable rows.*no room for the answer in max_len"):
        encode_answers(chats[1:2], codec_with("built-in"), 20, "--dataset")


def test_truncation_never_makes_a_pair_identical(messages):
    codec = codec_with("built-in")
    sides = [("q" * 50, "x", "y"), ("q", "a" * 50 + "x", "a" * 50 + "y"), ("q", "x", "x")]
    [pair] = encode_pairs([Pair(dialogue(q, a), dialogue(q, b)) for q, a, b in sides], codec, 20, "--dataset")
    assert [codec.tokenizer.decode(row.tokens) for row in pair] == [
        f"<s>User:\n{'q' * 10}\nAssistant:\n{x}</s>" for x in "xy"
    ]
    assert "1 dropped (chosen and rejected are identical within --max_len); 1 dropped" in messages.text


def bare(text):
    return Conversation((Turn("assistant", text),), "plain")


@pytest.mark.parametrize(
    ("chosen", "rejected", "wanted"),
    [
        (dialogue("q", "x", "r", "yes"), dialogue("q", "x", "r", "no"), ["yes</s>", "no</s>"]),
        (dialogue("q", "x", "r", "yes"), dialogue("q", "y", "r", "no"), ["x</s>yes</s>", "y</s>no</s>"]),
        (dialogue("q", "x", "r", "yes"), dialogue("q", "x", "s", "no"), ["yes</s>", "no</s>"]),
        (bare("a good day"), bare("a bad day"), ["a good day</s>", "a bad day</s>"]),
    ],
)
def test_preferences_train_the_answers_after_the_shared_turns(chosen, rejected, wanted):
    codec = codec_with("built-in")
    [sides] = encode_preferences([Pair(chosen, rejected)], codec, 99, "--dataset")
    rows = [row for [row] in sides]
    assert [trained_text(codec, row) for row in rows] == wanted
    assert [row.tokens for row in rows] == [codec.whole(chosen), codec.whole(rejected)]


@given(st.lists(texts, min_size=1, max_size=5).filter(lambda turns: len(turns) % 2), texts, texts, st.integers(26, 80))
def test_both_sides_of_a_preference_lose_the_same_oldest_text(turns, good, bad, limit):
    codec, answers = codec_with("built-in"), ["1" + good, "2" + bad]
    [sides] = encode_preferences([Pair(*(dialogue(*turns, text) for text in answers))], codec, limit, "--dataset")
    rows = [row for [row] in sides]
    prompts = {codec.tokenizer.decode(row.tokens[: row.trained[0]]) for row in rows}
    assert len(prompts) == 1 and prompts.pop().endswith(f"{turns[-1][-1]}\nAssistant:\n")
    for row, answer in zip(rows, answers, strict=True):
        whole = codec.tokenizer(answer + "</s>", add_special_tokens=False)["input_ids"]
        kept = [row.tokens[index] for index in row.trained]
        assert len(row.tokens) <= limit and kept == whole[: len(kept)] and len(kept) >= min(len(whole), limit // 2)


def test_preferences_that_cannot_be_told_apart_are_counted(messages):
    sides = [("q" * 50, "x", "y"), ("q", "z" * 50 + "x", "z" * 50 + "y"), ("q", "x", "x"), ("q", "x", "")]
    pairs = [Pair(dialogue(q, a), dialogue(q, b)) for q, a, b in sides]
    assert len(encode_preferences(pairs, codec_with("built-in"), 30, "--dataset")) == 1
    for note in ("identical within --max_len)", "are identical)", "1 dropped (no answer)", "1 shortened"):
        assert note in messages.text


def test_a_fingerprint_follows_content_and_order():
    codec, chats = codec_with("built-in"), [dialogue("q", "x"), dialogue("q", "y")]

    def fingerprints(chats):
        return [
            fingerprint(encode_answers(chats, codec, 30, "--dataset")),
            fingerprint(encode_pairs([Pair(*chats)], codec, 30, "--dataset")),
            fingerprint(encode_preferences([Pair(*chats)], codec, 30, "--dataset")),
            fingerprint(encode_prompts([Prompt(chat, "", {}) for chat in chats], codec, 30, "--dataset")),
        ]

    assert fingerprints(chats) == fingerprints(chats)
    assert len({*fingerprints(chats), *fingerprints(chats[::-1]), fingerprint([])}) == 9


@pytest.mark.parametrize("word", ["My phone keeps freezing, é. ", "a"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_huge_text_is_cut_before_it_is_tokenized_and_gives_the_same_tokens(word, place, monkeypatch):
    codec, sizes = codec_with("built-in"), []
    tokenize = tokenizing.Tokenizing._all
    monkeypatch.setattr(
        tokenizing.Tokenizing, "_all", lambda _, texts: sizes.extend(map(len, texts)) or tokenize(_, texts)
    )
    huge = word * (20_000 // len(word))
    chats = [dialogue(huge, end) if place == 0 else dialogue("q", end + huge) for end in "xy"]

    def encoded(long_text):
        for module in (tokenizing, encode, codec_module):
            monkeypatch.setattr(module, "LONG_TEXT", long_text)
        sizes.clear()
        return [
            fingerprint(encode_answers([*chats, bare(huge), dialogue(huge[:30], huge, style="plain")], codec, 40, "")),
            fingerprint(encode_pairs([Pair(*chats)], codec, 40, "")),
            fingerprint(encode_preferences([Pair(*chats)], codec, 40, "")),
            fingerprint(encode_prompts([Prompt(dialogue(huge), "", {})], codec, 40, "")),
        ], max(sizes)

    (cut, most), (whole, all_of_it) = encoded(400), encoded(10**6)
    assert cut == whole and most < 2_000 and all_of_it > 19_000


OLD_ROWS = [
    {"prompt": "My phone ", "input": "x", "completion": "keeps freezing", "label": False, "tools": [{"name": "f"}]},
    {"prompt": dialogue("a", "b").messages, "completion": "c", "images": ["cat.png"]},
    {"messages": [message | {"reasoning_content": "r"} for message in dialogue("a", "b", "c", "d").messages]},
    {"prompt": "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", "completion": "<think>b</think>c"},
    {"prompt": "No", "chosen": "Nothing happened.", "rejected": "Nobody came."},
    {"messages": [{"role": "assistant", "content": "a", "tool_calls": [{"name": "f"}]}]},
]


@pytest.mark.parametrize(
    ("template", "wanted"),
    [(None, "88f8362fcb92 a20a974966d9 b5c66bdb51d5"), ("qwen3_5_nothink", "4aec1e58b3c4 60610fa1f6b6 3cf96df7f34b")],
)
def test_version_1_gives_the_fingerprints_that_older_checkpoints_hold(template, wanted):
    """The wanted values come from the last release without `--data_version`. Never compute them again."""
    codec = codec_for(trl_template(template) if template else "", DataOptions(data_version=1))

    def rows(recognise):
        return read(OLD_ROWS, recognise, data_version=1, skip_bad_rows=True)

    stages = [(encode_answers, as_answer), (encode_preferences, as_pairs), (encode_prompts, as_prompt)]
    assert " ".join(fingerprint(stage(rows(recognise), codec, 200, ""))[:12] for stage, recognise in stages) == wanted
    assert codec.stop_tokens == {codec.tokenizer.eos_token_id}
