"""What the commands do with images: rewards get them, files hold them, and a changed one is noticed."""

import io
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import coati
from coati.cli import main
from coati.config.data import PreviewConfig
from coati.config.experiments import ReportConfig
from coati.data import EncodedPrompt, Record, as_prompt
from coati.distributed.terminal import harmless
from coati.errors import UserError
from coati.rewards import remote
from coati.tools.preview import preview
from coati.tools.report import report
from coati.trajectory import Trajectory
from tests.support.agents import FILE
from tests.support.judges import LoopbackJudge
from tests.support.pictures import data_url, from_data_url, picture, pixels, said
from tests.support.runs import flags, read_rows, write_rows
from tests.support.vision import build, plain_inputs, plain_model, plain_processor
from tests.tools.browser import BROWSER, browser_tab

A, B = picture(1, (40, 24)), picture(2, (16, 33))
ROWS = [
    {"prompt": [said("user", None, "What?")], "images": ["a.png"]},
    {"prompt": [said("user", None, "What?")], "images": ["b.png"]},
    {"prompt": [said("user", "None.")], "images": []},
    {
        "prompt": [said("user", {"type": "image_url", "image_url": {"url": data_url(B)}}, "or", None)],
        "images": ["a.png"],
    },
]
SHOWN = [[A], [B], [], [B, A]]
GREEDY = {"temperature": 0, "max_new_tokens": 5, "precision": "fp32"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build("gemma3", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    A.save(folder / "a.png")
    B.save(folder / "b.png")
    return write_rows(folder / "rows.jsonl", ROWS)


def inputs_of(folder, messages, pictures, **options):
    processor = plain_processor(folder)
    return plain_inputs(
        processor, processor.tokenizer.apply_chat_template(messages, tokenize=False, **options), pictures
    )


def greedy(folder, messages, pictures):
    inputs = inputs_of(folder, messages, pictures, add_generation_prompt=True)
    tokens = plain_model(folder).generate(**inputs, do_sample=False, max_new_tokens=5)[
        0, inputs["input_ids"].shape[1] :
    ]
    return plain_processor(folder).tokenizer.decode(tokens, skip_special_tokens=True)


def places(row):
    """The row's prompt with a bare part for each image."""
    return [said("user", *(part.get("text") for part in row["prompt"][0]["content"]))]


def test_generate_writes_rows_that_hold_their_images(model, data, tmp_path):
    got = []

    def reward(prompts, images, **_):
        in_prompts = [[part["image"] for part in prompt[0]["content"] if "image" in part] for prompt in prompts]
        got.extend(zip(map(pixels, images), map(pixels, in_prompts), strict=True))
        return list(map(len, images))

    output = tmp_path / "replies.jsonl"
    coati.generate(
        coati.GenerateConfig(pretrain=model, prompt_dataset=data, reward_fn=reward, output=output, samples=1, **GREEDY)
    )
    assert sorted(got) == sorted((pixels(images), pixels(images)) for images in SHOWN)
    for line, row, images in zip(read_rows(output), ROWS, SHOWN, strict=True):
        assert line["completions"] == [greedy(model, places(row), images)] and line["scores"] == [len(images)]
        assert pixels(image.open() for image in as_prompt(Record(line, "")).conversation.images) == pixels(images)


def test_a_lone_image_column_reaches_a_reward_under_its_own_name(model):
    def reward(prompts, completions, **columns):
        assert prompts == ["Q", "R"] and all(isinstance(text, str) for text in completions)
        assert pixels(columns["image"][:1]) == pixels(columns["images"][0]) == pixels([A])
        assert (columns["image"][1], columns["images"][1]) == (None, [])
        return [1, 0]

    rows = [{"prompt": "Q", "image": A}, {"prompt": "R"}]
    config = coati.EvalConfig(pretrain=model, prompt_dataset=rows, reward_fn=reward, samples=1, **GREEDY)
    assert coati.evaluate(config)["reward"] == 0.5


def test_the_judge_gets_each_image_once(model, data):
    with LoopbackJudge() as judge:
        coati.generate(
            coati.GenerateConfig(pretrain=model, prompt_dataset=data, samples=2, max_new_tokens=3, **judge.flags)
        )
    asked = {}
    for call in judge.calls:
        urls = [part["image_url"]["url"] for part in call.parts if part["type"] == "image_url"]
        asked[tuple(pixels(map(from_data_url, urls)))] = call.question["context"][0]["content"]
    assert asked.keys() == {tuple(pixels(images)) for images in SHOWN}
    assert asked[tuple(pixels([B, A]))] == said("user", 1, "or", 2)["content"]


def test_a_reward_server_gets_the_images_and_reads_no_file(model, data):
    prompt = as_prompt(Record({"prompt": [said("user", A, "Q")]}, ""))
    trajectory = Trajectory(EncodedPrompt(prompt, prompt.conversation, []), text="Red.")
    body = remote.write_request([trajectory], plain_processor(model).tokenizer)
    assert remote.read_request(body) == [prompt.conversation.answered("Red.")]
    request = json.loads(body)
    request["conversations"][0]["messages"][0]["content"][0]["image_url"]["url"] = str(data.with_name("a.png"))
    with pytest.raises(remote.Malformed, match="data: URLs"):
        remote.read_request(json.dumps(request).encode())


def test_a_reward_model_reads_images_with_its_own_processor(tiny, model, data, tmp_path):
    pairs = [{"prompt": "Q", "chosen": "Yes", "rejected": "No", "image": image} for image in (A, B)]
    scorer = tmp_path / "scorer"
    coati.train_reward_model(
        coati.RewardConfig(pretrain=model, dataset=pairs, save_path=scorer, max_steps=1, lr=0.01, precision="fp32")
    )

    def plain_score(messages, pictures):
        with torch.no_grad():
            return plain_model(scorer, AutoModelForSequenceClassification)(
                **inputs_of(scorer, messages, pictures)
            ).logits.item()

    scores = [
        row["chosen_score"] for row in coati.score(coati.ScoreConfig(rm_path=scorer, dataset=pairs, precision="fp32"))
    ]
    wanted = [plain_score([said("user", None, "Q"), said("assistant", "Yes")], [image]) for image in (A, B)]
    assert scores == pytest.approx(wanted, abs=1e-4) and abs(wanted[0] - wanted[1]) > 1e-3

    settings = {"pretrain": build("llava", tmp_path / "policy"), "prompt_dataset": data, "samples": 1, **GREEDY}
    for line, row, images in zip(
        coati.generate(coati.GenerateConfig(rm_path=scorer, **settings)), ROWS, SHOWN, strict=True
    ):
        dialogue = [*places(row), said("assistant", *line["completions"])]
        assert line["scores"] == pytest.approx([plain_score(dialogue, images)], abs=1e-4)
    with pytest.raises(UserError, match=r"reward model .* reads only text"):
        coati.generate(coati.GenerateConfig(rm_path=tiny.classifier("gpt2"), **settings))


def test_chat_shows_images_with_a_message(model, data, monkeypatch, capsys):
    a, b = data.with_name("a.png"), data.with_name("b.png")
    first = greedy(model, question := [said("user", None, "Q")], [A])
    assert coati.chat(coati.ChatConfig(pretrain=model, input="Q", image=a, **GREEDY)) == first
    second = greedy(model, [*question, said("assistant", first), said("user", None, "R")], [A, B])
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Q\n/image {b}\nR\n/retry\n/new\nQ\n"))
    capsys.readouterr()
    assert not main(["chat", *flags(pretrain=model, image=a, **GREEDY)])
    assert capsys.readouterr().out == "".join(f"{harmless(reply)}\n" for reply in (first, second, second, first))
    with pytest.raises(UserError, match=r"none.png: there is no image file"):
        coati.chat(coati.ChatConfig(pretrain=model, input="Q", image=a.with_name("none.png")))


@pytest.fixture(scope="module")
def run(model, data, tmp_path_factory):
    settings = {"pretrain": model, "prompt_dataset": data, "eval_dataset": data, "prompt_order": "file"}
    settings |= {"reward_fn": lambda completions: [len(reply[0]["content"]) for reply in completions]}
    settings |= {"experience_batch_size": 8, "group_size": 2, "max_new_tokens": 4, "log_samples": "all"}
    settings |= {"save_path": tmp_path_factory.mktemp("runs") / "grpo", "num_episodes": 1, "save_every": 1}
    coati.train_grpo(config := coati.GRPOConfig(**settings))
    return config


def test_the_log_has_small_copies_which_are_not_taken_for_data(run):
    lines = read_rows(log := Path(run.save_path, "samples.jsonl"))
    sizes = [[from_data_url(image["thumbnail"]).size for image in line.get("images", ())] for line in lines]
    assert sizes == [[image.size for image in images] for images in SHOWN for _ in range(2)]
    with pytest.raises(UserError, match=r"line 1: .*small copies"):
        list(preview(PreviewConfig(file=log, task="prompts")))


def test_the_report_shows_the_small_copies_and_fetches_nothing(run, tmp_path):
    if BROWSER is None:
        pytest.skip("needs Chromium")
    shutil.copytree(run.save_path, folder := tmp_path / "run")
    lines = read_rows(folder / "samples.jsonl")
    lines[1]["later_images"] = [*lines[2]["images"], {"thumbnail": "x.png"}]
    write_rows(folder / "samples.jsonl", lines)
    report(ReportConfig(runs=folder, output=tmp_path / "report.html"))
    with browser_tab(tmp_path / "profile") as tab:
        tab.open(tmp_path / "report.html")
        tab.wait("document.querySelector('output').value && [...document.images].every(image => image.complete)")
        widths = tab.value("[...document.querySelectorAll('#groups img')].map(image => image.naturalWidth)")
    assert widths == [image.width for image in (A, B, B, B, A)]


def test_resuming_notices_a_changed_image(run, data, tmp_path):
    shutil.copytree(data.parent, tmp_path / "moved")
    shutil.copytree(run.save_path, tmp_path / "run")
    rows = tmp_path / "moved" / data.name
    resumed = replace(run, prompt_dataset=rows, save_path=tmp_path / "run", resume=True, num_episodes=2)
    picture(3, A.size).save(rows.with_name("a.png"))
    with pytest.raises(UserError, match=r"not the same|changed"):
        coati.train_grpo(resumed)
    A.save(rows.with_name("a.png"))
    coati.train_grpo(resumed)
    assert {line["step"] for line in read_rows(tmp_path / "run/samples.jsonl")} == {1, 2}


def test_check_shows_an_images_placeholders_once_with_their_count(model, data, capsys):
    sizes = flags(num_prompts=4, group_size=2, num_transcripts=8, max_new_tokens=3, audit=False)
    main(["check", *flags(pretrain=model, prompt_dataset=data, reward_fn=f"{FILE}:last_digit"), *sizes])
    processor, text = plain_processor(model), capsys.readouterr().out
    placeholder = processor.tokenizer.image_token
    shortened = f"{placeholder}{{{processor.image_seq_length}}}"
    assert text.count(placeholder) == text.count(shortened) == 2 * sum(map(len, SHOWN))
