"""Tools and environments that return images. Each context is held against the model's own processor."""

from functools import cache

import pytest

from tests.support.agents import scripted
from tests.support.pictures import file_bytes, ids, picture, pictures_in, pixels, plain_tokens, said, seeing_codec
from tests.support.vision import build

A, B = picture(1, (40, 24)), picture(2, (16, 33))
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=look>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


def looking(result):
    def look():
        """Take a screenshot."""
        return result

    return look


@pytest.mark.parametrize(
    ("name", "template", "call", "end"),
    [
        ("qwen3_5", "qwen3_5_nothink", XML_CALL, "<|im_end|>"),
        ("qwen2_5_vl", "qwen2_5_vl", CALL, "<|im_end|>"),
        ("gemma3", "gemma3", CALL, "<end_of_turn>"),
        ("smolvlm", "smolvlm", f" {CALL}", "<end_of_utterance>"),
    ],
)
def test_a_tools_image_is_read_as_the_saved_template_reads_it(folders, name, template, call, end):
    class Screen:
        def reset(self):
            return A

    codec, parts = seeing_codec(folders(name), template), said("tool", "Here:", B)["content"]
    with scripted(codec=codec, tools=[look := looking(parts)], environment_factory=Screen) as play:
        [trajectory] = play([call + end, "Done." + end])
    [row] = trajectory.rows
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    messages, options = [said("user", "Hi.", A), called, said("tool", "Here:", B)], {"add_generation_prompt": True}
    wanted = plain_tokens(folders(name), codec.tokenizer.chat_template, messages, tools=[look], **options)
    assert ids(row.tokens[: trajectory.turn_starts[1]]) == wanted and pictures_in(row.tokens) == pixels([A, B])
    assert codec.tokenizer.decode(trajectory.completion_ids) == f"{call}{end}Done.{end}"


@pytest.mark.parametrize("template", ["qwen2_5_vl", "qwen3_5_think"])
def test_a_game_shows_an_image_in_each_turn_even_where_history_is_rewritten(folders, template):
    class Game:
        def reset(self):
            return [{"type": "image", "image": file_bytes(A)}]

        def step(self, reply):
            return ["Not <|image_pad|> but", B], 0.0, "Two" in reply

    codec = seeing_codec(folders("qwen3_5"), template)
    with scripted(codec=codec, environment=Game) as play:
        [trajectory] = play([["Hm\n</think>\n\nOne <|image", "_pad|><|im_end|>"], "Hm\n</think>\n\nTwo<|im_end|>"])
    last = trajectory.rows[-1].tokens
    assert len(trajectory.rows) == 1 + (template == "qwen3_5_think") and pictures_in(last) == pixels([A, B])
    assert codec.placeholders.processor.token not in last  # the policy and the game only spelled it
    assert all(text in codec.tokenizer.decode(last) for text in ("One <|image_pad|>", "Not <|image_pad|> but"))


@pytest.mark.parametrize(
    ("result", "error"),
    [
        ([{"type": "image", "image": b"broken"}], "no PNG"),
        ([{"type": "image", "image": __file__}], "must be a data: URL"),
        ([{"type": "audio", "data": ""}], "no video or audio"),
        (picture(size=(900, 4)), "cannot be shown"),
        ([A] * 60, "too long: 0 characters and 60 images"),
    ],
)
def test_an_image_that_cannot_be_shown_is_an_error_for_the_policy(folders, result, error):
    codec = seeing_codec(folders("qwen2_5_vl"), "qwen2_5_vl")
    with scripted(codec=codec, max_seq_len=900, tools=[looking(result)]) as play:
        [trajectory] = play([CALL + "<|im_end|>", "Done.<|im_end|>"])
    assert error in trajectory.calls[0].text and trajectory.ended and not pictures_in(trajectory.rows[0].tokens)


def test_data_that_only_speaks_of_images_stays_text():
    for result in ({"type": "image", "name": "a.png"}, [{"type": "image", "name": "a.png"}, {"type": "folder"}]):
        with scripted(tools=[looking(result)]) as play:
            [trajectory] = play([CALL + "</s>", "Done.</s>"])
        assert trajectory.calls[0].text == str(result)


def test_a_model_that_reads_only_text_gets_no_image(caplog):
    class Game:
        def reset(self, first):
            return first

        def step(self, reply):
            return A, 0.0, False

    with scripted(tools=[looking(A)]) as play:
        [trajectory] = play([CALL + "</s>", "Done.</s>"])
    assert (
        trajectory.calls[0].error and "The result of look: there is an image, but the model reads only" in caplog.text
    )
    with scripted(environment=Game) as play:
        faults = [trajectory.fault for trajectory in play(["One</s>"], [{"first": A}, {"first": "Go."}])]
    assert [fault.partition(", but")[0] for fault in faults] == [
        f"Game.{name}: there is an image" for name in ("reset", "step")
    ]
