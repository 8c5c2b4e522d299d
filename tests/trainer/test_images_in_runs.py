"""Every method on rows with none, one or two images, from the files to an export that plain transformers reads."""

from unittest import mock

import PIL.Image
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import coati
from coati.batch import Row
from coati.cli import main
from coati.errors import UserError
from coati.images import Image, ImageToken, image_spans
from coati.models import Source
from coati.trainer.kto import mismatched
from coati.trainer.teacher import SampledTeacher
from tests.support.runs import ROOT, flags, read_rows
from tests.support.vision import (
    counting_encodings,
    picture,
    plain_inputs,
    plain_model,
    plain_processor,
    row_tokens,
    write_image_rows,
)

IMAGES = 6  # in the six rows
REWARD = f"{ROOT}/tests/support/runs.py:hash_tokens"
SAMPLING = {"num_episodes": 2, "experience_batch_size": 12, "train_batch_size": 6, "max_new_tokens": 5}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_image_rows(tmp_path_factory.mktemp("rows"))


def train(command, data, model, folder, **settings):
    """The lines of the run's metrics.jsonl."""
    if command in ("grpo", "ppo", "distill"):
        settings = {"prompt_dataset": data[command], **SAMPLING, **settings}
    else:
        settings = {"dataset": data[command], "batch_size": 6, "max_epochs": 2, "lr_scheduler": "constant", **settings}
    main([command, *flags(pretrain=model, save_path=folder, precision="fp32", lr=1e-3, **settings)])
    return read_rows(folder / "metrics.jsonl")


def inputs_of(processor, file, row, answer):
    """transformers' inputs for a row with one of its answers, and the length of its prompt."""
    pictures = [PIL.Image.open(file.parent / name) for name in row["images"]]
    texts = (
        processor.apply_chat_template(row["prompt"], add_generation_prompt=True),
        processor.apply_chat_template(row["prompt"] + row[answer]).rstrip("\n"),
    )
    prompt, whole = (plain_inputs(processor, text, pictures) for text in texts)
    return whole, prompt["input_ids"].shape[1]


def plain_log_probs(model, folder, file, answer="completion"):
    """Of each row's answer, token by token."""
    processor = plain_processor(folder)
    for row in read_rows(file):
        inputs, start = inputs_of(processor, file, row, answer)
        log_probs = model(**inputs).logits[0, start - 1 : -1].log_softmax(-1)
        yield log_probs.gather(1, inputs["input_ids"][0, start:, None])[:, 0]


def tower_of(folder):
    weights = load_file(folder / "model.safetensors")
    return torch.cat([weights[key].flatten() for key in sorted(weights) if "vis" in key])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5", {}),
        ("gemma3", {"train_vision": True}),
        ("idefics3", {"max_image_pixels": 256, "lora_rank": 2}),
        ("mistral3", {"train_vision": True, "lora_rank": 2, "max_image_pixels": 600}),
    ],
)
@torch.no_grad()
def test_sft_has_the_loss_of_transformers_before_and_after(seeing, data, tmp_path, name, settings):
    with torch.enable_grad():
        first, *_, last = train("sft", data, seeing(name), tmp_path, eval_dataset=data["sft"], **settings)
    models = [(plain_model(seeing(name)), first["loss"]), (plain_model(tmp_path), last["eval/loss"])]
    if "lora_rank" in settings:
        models.append((PeftModel.from_pretrained(plain_model(seeing(name)), tmp_path / "adapter"), last["eval/loss"]))
    for model, loss in models:
        wanted = -torch.cat(list(plain_log_probs(model, tmp_path, data["sft"]))).mean()
        assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert last["eval/loss"] < first["loss"]
    assert tower_of(tmp_path).equal(tower_of(seeing(name))) != ("train_vision" in settings)


def test_dpo_ends_with_the_margins_of_transformers_and_encodes_each_image_once(seeing, data, tmp_path):
    start = seeing("qwen2_5_vl")
    with counting_encodings() as calls:
        *_, last = train("dpo", data, start, tmp_path, eval_dataset=data["dpo"], beta=1)
    assert len(calls) == IMAGES

    def totals(folder, side):
        return torch.stack([row.sum() for row in plain_log_probs(plain_model(folder), folder, data["dpo"], side)])

    margins = (
        totals(tmp_path, "chosen") - totals(start, "chosen") - totals(tmp_path, "rejected") + totals(start, "rejected")
    )
    assert last["eval/loss"] == pytest.approx(-torch.nn.functional.logsigmoid(margins).mean().item(), rel=1e-4)


def test_kto_starts_from_its_reference_and_learns(seeing, data, tmp_path):
    first, second = train("kto", data, seeing("gemma3"), tmp_path)
    assert first["loss"] == pytest.approx(0.5, abs=1e-5) and second["loss"] < 0.499


def test_a_mismatched_row_holds_only_whole_images():
    one, two = ([ImageToken(9, Image.of(picture(seed)), index) for index in range(4)] for seed in (0, 1))
    asked = Row.reply([3, *one, 4], [5])
    turns = [Row.reply([3, 6, 7, 8, 4], [5]), Row([3, 6, 2, 5, *two, 4, 5], [3, 9])]  # the second rewrites the prompt
    for max_len in range(4, 16):
        for row in mismatched(asked, turns, max_len):
            assert len(row.tokens) <= max_len and all(len(span) == 4 for _, span in image_spans(row.tokens))


def test_a_reward_model_scores_in_transformers_as_in_its_run_and_serves_ppo(seeing, data, tmp_path):
    folder = tmp_path / "reward"
    *_, last = train("reward", data, seeing("gemma3"), folder, eval_dataset=data["reward"])
    model, processor = plain_model(folder, AutoModelForSequenceClassification), plain_processor(folder)
    margins = []
    for row in read_rows(data["reward"]):
        pictures = [PIL.Image.open(data["reward"].parent / name) for name in row["images"]]
        texts = [processor.apply_chat_template(row["prompt"] + row[side]) for side in ("chosen", "rejected")]
        chosen, rejected = (model(**plain_inputs(processor, text, pictures)).logits[0, 0] for text in texts)
        margins.append(chosen - rejected)
    wanted = -torch.nn.functional.logsigmoid(torch.stack(margins)).mean().item()
    assert last["eval/loss"] == pytest.approx(wanted, rel=1e-4)

    with counting_encodings() as calls:  # for the decoder, the actor, the reference, the critic and the reward model
        first, second = train("ppo", data, seeing("gemma3"), tmp_path / "ppo", rm_path=folder)
    assert len(calls) == IMAGES
    assert first["first_ratio_error"] < 1e-4 and abs(first["kl"]) < 1e-4 < abs(second["kl"])


@pytest.mark.parametrize(("name", "lora_rank"), [("qwen3_5", 0), ("llava", 2)])
def test_grpo_with_a_trained_tower_keeps_its_ratio_and_its_first_reference(seeing, data, tmp_path, name, lora_rank):
    settings = {"reward_fn": REWARD, "group_size": 2, "kl_coef": 0.1, "train_vision": True, "lora_rank": lora_rank}
    first, second = train("grpo", data, seeing(name), tmp_path / "run", need_optim_ckpt=True, **settings)
    assert max(first["first_ratio_error"], second["first_ratio_error"]) < 1e-4
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"])
    assert not tower_of(tmp_path / "run").equal(tower_of(seeing(name)))
    main(["export", str(tmp_path / "run/checkpoints/step-000002"), *flags(output=tmp_path / "out", dtype="fp32")])
    assert tower_of(tmp_path / "out").equal(tower_of(tmp_path / "run"))


def test_a_student_has_no_divergence_from_itself_and_some_from_another(seeing, data, tmp_path):
    student = seeing("smolvlm")
    [own] = train("distill", data, student, tmp_path / "own", teacher=student, num_episodes=1, train_batch_size=12)
    [other] = train("distill", data, student, tmp_path / "other", teacher=seeing("smolvlm", 1), num_episodes=1)
    assert abs(own["teacher_kl"]) < 1e-4 and other["teacher_loss"] > 0.01


def test_a_teacher_reads_images_as_its_own_processor_spells_them(seeing):
    teacher = Source.open(seeing("idefics3"), "--teacher")
    student, images = teacher.with_image_limit(256), [Image.of(picture(0, 40, 40)), Image.of(picture(1))]
    ours, theirs = (row_tokens(source, "a<image>bc<image>de", images) for source in (student, teacher))
    assert len(ours) < len(theirs)
    engine = mock.Mock()
    engine.start_infer.return_value = lambda: [torch.zeros(2)]
    SampledTeacher(engine, teacher, student, mock.Mock(), 1.0).log_probs([Row(ours, [9, len(ours) - 1])])
    [row] = engine.start_infer.call_args.args[0]
    assert row.tokens == theirs
    assert [theirs[index] for index in row.trained] == [ours[9], ours[-1]] == teacher.tokenizer.encode("ce")[1:]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (None, {"train_vision": True}, "needs a multimodal model"),
        ("llava_next", {"train_vision": True}, "is a llava_next model"),
        ("qwen3_vl", {}, "cannot give images to"),
        ("gemma3", {"train_vision": True, "lora_rank": 2, "lora_targets": "gate_proj"}, "no layer in the tower"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_a_step(seeing, tiny, data, tmp_path, name, settings, message):
    model = seeing(name) if name else tiny.causal("llama")
    with pytest.raises(UserError, match=message):
        coati.train_sft(coati.SFTConfig(pretrain=model, dataset=data["sft"], save_path=tmp_path / "run", **settings))
