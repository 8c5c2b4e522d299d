"""Rows with images as tokens, against each family's own processor in transformers."""

import os
from functools import cache

import pytest

from coati.config import GRPOConfig
from coati.config.data import DataOptions, PreviewConfig
from coati.config.lengths import Limit
from coati.data import DataSource, as_answer, as_pairs, as_prompt, encode, read_rows
from coati.data.streams import PromptStream
from coati.errors import UserError
from coati.images import ImageToken, image_tokens
from coati.tools.preview import preview
from tests.support.pictures import ids, picture, pictures_in, pixels, plain_tokens, said, seeing_codec
from tests.support.runs import write_rows
from tests.support.templates import codec_for
from tests.support.vision import SEEING, build, plain_inputs, plain_processor

A, B = picture(1, (40, 24)), picture(2, (16, 33))
# Each family with the tests' own template, and with those of real models.
TEMPLATES = [
    *((name, None) for name in SEEING),
    *(("qwen3_5", "qwen3_5_nothink"), ("qwen2_5_vl", "qwen2_5_vl"), ("gemma3", "gemma3"), ("smolvlm", "smolvlm")),
    *(("idefics3", "idefics3"), ("llava", "llava_next"), ("mistral3", "mistral_medium_3_5")),
]
PROMPTS = [
    [said("user", A, "What is it?")],
    [said("user", "No image.")],
    [said("user", "Text first.", B)],
    [said("user", A)],
    [said("user", "Is\n", A, B, "\nlike", A, "?")],
    [said("user", A, "One?"), said("assistant", "Yes."), said("user", "Two?", B)],
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


def read(rows, recognise):
    return read_rows(DataSource.open(rows, "--dataset"), "train", recognise, DataOptions())


def given(messages):
    return pixels(part["image"] for message in messages for part in message["content"] if "image" in part)


@pytest.mark.parametrize(("name", "template"), TEMPLATES)
def test_the_tokens_are_those_of_the_models_own_processor(folders, name, template):
    codec = seeing_codec(folders(name), template)

    def plain(messages, **options):
        return plain_tokens(folders(name), codec.tokenizer.chat_template, messages, **options)

    rows = [{"prompt": prompt, "chosen": "Good.", "rejected": "Bad."} for prompt in PROMPTS]
    prompts = encode.encode_prompts(read(rows, as_prompt), codec, 9999, "")
    answers = encode.encode_answers(read(rows, as_answer), codec, 9999, "")
    pairs = encode.encode_pairs(read(rows, as_pairs), codec, 9999, "")
    sides = encode.encode_preferences(read(rows, as_pairs), codec, 9999, "")
    for messages, prompt, [answer], (_, bad), ([chosen], _) in zip(
        PROMPTS, prompts, answers, pairs, sides, strict=True
    ):
        assert ids(prompt.tokens) == plain(messages, add_generation_prompt=True)
        assert ids(bad.tokens) == plain([*messages, said("assistant", "Bad.")])
        assert ids(answer.tokens) == plain([*messages, said("assistant", "Good.")])[: len(answer.tokens)]
        assert answer.tokens == chosen.tokens and answer.tokens[: answer.trained[0]] == prompt.tokens
        assert pictures_in(prompt.tokens) == pictures_in(bad.tokens) == given(messages)
        assert codec.placeholders.processor.token not in prompt.tokens  # each of them knows its image
        assert prompt.tokens == codec.prompt(prompt.seen)  # as before they were stored


@pytest.mark.parametrize("name", SEEING)
def test_a_spelled_placeholder_stays_text_in_every_role(folders, name):
    codec = seeing_codec(folders(name))
    processor = codec.placeholders.processor
    spelled = f"a {processor.marker} b {processor.spelling} c"
    turns = [said(role, spelled) for role in ("system", "user", "assistant")]
    rows = [{"messages": turns}, {"text": spelled}, {"messages": [said("user", A, spelled), turns[2]]}]
    encoded = encode.encode_answers(read(rows, as_answer), codec, 9999, "")
    for [row], texts, images in zip(encoded, (3, 1, 2), ([], [], [A]), strict=True):
        assert codec.tokenizer.decode(row.tokens).count(spelled) == texts and pictures_in(row.tokens) == pixels(images)
        assert processor.token not in row.tokens
        assert images or codec.tokenizer.convert_tokens_to_ids(processor.marker) not in row.tokens


def test_a_prompt_that_is_templated_already_has_its_images_at_its_markers(folders):
    codec = seeing_codec(folder := folders("qwen2_5_vl"))
    text = codec.tokenizer.apply_chat_template([said("user", "See", None)], tokenize=False, add_generation_prompt=True)
    [prompt] = encode.encode_prompts(read([{"prompt": text, "image": A}], as_prompt), codec, 999, "")
    assert [ids(prompt.tokens)] == plain_inputs(plain_processor(folder), text, [A])["input_ids"].tolist()
    with pytest.raises(UserError, match="no marker for each image"):
        encode.encode_prompts(read([{"prompt": text, "images": [A, B]}], as_prompt), codec, 999, "")


def test_without_a_template_the_marker_stands_in_the_text(folders):
    codec = seeing_codec(folder := folders("gemma3"))
    codec.choose_template("none", [])
    [prompt] = encode.encode_prompts(read([{"prompt": "It is", "image": A}], as_prompt), codec, 999, "")
    wanted = plain_inputs(plain_processor(folder), "<s><start_of_image>It is", [A])
    assert [ids(prompt.tokens)] == wanted["input_ids"].tolist()


def test_a_template_that_leaves_an_image_out_is_noticed(folders):
    rows = read([{"prompt": [said("system", "Look:", A), said("user", "Q")]}], as_prompt)
    with pytest.raises(UserError, match="a place for 0 of 1 images"):
        encode.encode_prompts(rows, seeing_codec(folders("gemma3"), "gemma3"), 999, "")


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "smolvlm"])
def test_no_limit_cuts_or_drops_an_image(folders, name):
    codec, messages = seeing_codec(folders(name)), PROMPTS[-1]
    rows = [{"prompt": messages, "chosen": "Good enough.", "rejected": "Bad."}]
    prompts, answers, pairs = (read(rows, recognise) for recognise in (as_prompt, as_answer, as_pairs))
    written = [codec.placeholders.processor.text(image) for image in prompts[0].conversation.images]
    stages = [
        lambda limit: [encode.encode_prompts(prompts, codec, limit, "")[0]],
        lambda limit: encode.encode_answers(answers, codec, limit, "")[0],
        lambda limit: encode.encode_pairs(pairs, codec, limit, "")[0],
        lambda limit: sum(encode.encode_preferences(pairs, codec, limit, "")[0], ()),
    ]
    codec.identity = lambda _: None  # the cache would only take time
    for stage in stages:
        lengths, refusals = set(), set()
        for limit in range(8, max(len(row.tokens) for row in stage(999)) + 3, 3):
            try:
                encoded = stage(limit)
            except UserError as error:
                refusals.add(str(error))
                continue
            for row in encoded:
                lengths.add(len(row.tokens))
                assert len(row.tokens) <= limit and pictures_in(row.tokens) == pixels([A, B])
                assert all(text in codec.tokenizer.decode(row.tokens) for text in written)
        assert len(lengths) > 1 and any("max_image_pixels" in refusal for refusal in refusals)


def test_a_model_that_cannot_read_an_image_names_the_row(folders, tmp_path):
    A.save(tmp_path / "a.png")
    picture(size=(900, 4)).save(tmp_path / "thin.png")
    rows = [{"prompt": "Q"}, {"prompt": "Q", "image": "a.png"}, {"prompt": "Q", "image": "thin.png"}]
    prompts = read(write_rows(tmp_path / "rows.jsonl", rows), as_prompt)
    with pytest.raises(UserError, match=r"rows.jsonl, line 2: .* reads only text"):
        encode.encode_prompts(prompts, codec_for(""), 999, "")
    with pytest.raises(UserError, match=r"rows.jsonl, line 3: .* processor refuses"):
        encode.encode_prompts(prompts, seeing_codec(folders("qwen3_5")), 999, "")


def test_the_cache_and_the_fingerprint_follow_the_images_content(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("COATI_CACHE", str(tmp_path / "cache"))
    codec = seeing_codec(folders("gemma3"))

    def encoded(place, image):
        (tmp_path / place).mkdir(exist_ok=True)
        image.save(tmp_path / place / "a.bmp")  # all have the same length, and get the same time
        os.utime(tmp_path / place / "a.bmp", (0, 0))
        file = write_rows(tmp_path / place / "rows.jsonl", [{"prompt": "Q", "image": "a.bmp"}])
        prompts = encode.encode_prompts(read(file, as_prompt), codec, 999, "")
        assert pictures_in(prompts[0].tokens) == pixels([image])
        return prompts.fingerprint, encode.fingerprint(list(prompts))

    first, cached = encoded("here", A), encoded("here", A)
    assert len(list(tmp_path.glob("cache/rows/*.rows"))) == 1
    assert first == cached == encoded("moved", A)
    assert not set(first) & set(encoded("here", picture(3, A.size)))


def test_a_stream_keeps_its_images_and_notices_a_changed_one(folders):
    def stream_of(*images):
        source = DataSource.open(({"prompt": "Q", "image": image} for image in images), "--prompt_dataset")
        stream = PromptStream(source, as_prompt, GRPOConfig(), seeing_codec(folders("gemma3")), Limit(999, cuts=False))
        stream.start(())
        return stream

    stream = stream_of(A, B)
    assert [pictures_in(stream.prompt(index).tokens) for index in (1, 0)] == [pixels([B]), pixels([A])]
    stream_of(A, B).restore(stream.state())
    with pytest.raises(UserError, match="has changed"):
        stream_of(A, A).restore(stream.state())


def test_the_preview_counts_an_images_tokens_at_each_size(folders):
    def counted(**options):
        rows = [{"prompt": "Q", "completion": "A", "image": picture(size=(32, 32))}]
        [line] = preview(PreviewConfig(file=rows, pretrain=folders("qwen3_5"), **options))
        return line["image_tokens"]

    assert (counted(), counted(max_image_pixels=256)) == (16, 4)  # a token has 8 by 8 pixels


def test_tokens_hold_each_features_number(folders):
    codec = seeing_codec(folders("mistral3"))
    [prompt] = encode.encode_prompts(read([{"prompt": "Q", "images": [A, A]}], as_prompt), codec, 999, "")
    [image, _], processor = prompt.seen.images, codec.placeholders.processor
    features = [ImageToken(processor.token, image, index) for index in range(processor.count(image))]
    assert [token for _, token in image_tokens(prompt.tokens)] == 2 * features
