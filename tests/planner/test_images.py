"""What images add to a plan, against the models' own processors and towers, and against torch's allocator."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import coati
from coati.cli import main
from coati.planner import jobs
from tests.planner.test_peaks import peak_of_second_step
from tests.support import vision
from tests.support.peaks import AfterEachStep
from tests.support.runs import flags


def planned(capsys, command, folder, **settings):
    main(["plan", command, "--json", *flags(pretrain=folder, **settings)])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", vision.SEEING)
def test_the_plan_counts_the_processors_tokens_and_the_towers_weights(capsys, seeing, name):
    folder, settings = seeing(name), {"reward_fn": "final_number", "image_side": 40, "max_new_tokens": 4}
    model, processor = vision.plain_model(folder), vision.plain_processor(folder)
    asked = [{"role": "user", "content": [{"type": "image"}] * 2}]
    text = processor.tokenizer.apply_chat_template(asked, tokenize=False)
    tokens = vision.plain_inputs(processor, text, [vision.picture(0, 40, 40)] * 2)["input_ids"]
    of_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    tower = sum(weight.numel() for weight in model.parameters() if weight not in of_text)

    bare, frozen = (planned(capsys, "grpo", folder, images=count, **settings) for count in (0, 2))
    assert frozen["images"]["tokens"] == (tokens == model.config.image_token_id).sum()
    assert frozen["models"].pop("tower")["parameters"] == tower and frozen["models"] == bare["models"]
    assert frozen["peak"] > bare["peak"] and frozen["host"]["processes"] > bare["host"]["processes"]
    trained = planned(capsys, "sft", folder, train_vision=True, image_side=40)
    assert [row["parameters"] for row in trained["models"].values()] == [model.num_parameters()]


def test_a_plan_for_text_alone_says_so(capsys, seeing):
    main(["plan", "sft", "--pretrain", str(seeing("llava"))])
    assert "for text alone" in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings", [{}, {"train_vision": True}, {"train_vision": True, "grad_checkpoint": True}], ids=str
)
def test_a_runs_own_plan_is_within_15_percent_of_its_peak(tmp_path, monkeypatch, settings):
    """Nearly all of this model is its tower."""
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}}
    config = AutoConfig.from_pretrained(folder := vision.build("idefics3", tmp_path / "model", **sizes))
    config.vision_config.update({"image_size": 128, "hidden_size": 64, "intermediate_size": 256})
    config.vision_config.num_hidden_layers, config.scale_factor = 4, 8
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)

    plans, fitted = [], jobs.fitted
    monkeypatch.setattr(jobs, "fitted", lambda *arguments: plans.append(fitted(*arguments)) or plans[-1])
    rows = [{"prompt": "What?", "completion": "That.", "image": vision.picture(seed, 128, 128)} for seed in range(9)]
    usual = {"batch_size": 4, "max_steps": 2, "precision": "fp32", "save_path": tmp_path / "run"}
    config = coati.SFTConfig(pretrain=folder, dataset=rows[1:], eval_dataset=rows[:1], **usual | settings)
    measured = peak_of_second_step(lambda action: coati.train_sft(config, [AfterEachStep("sft", action)]))
    print(
        f"\npeak | images | {settings} | measured {measured / 2**20:.2f} MiB | plan {plans[0].peak / measured - 1:+.1%}"
    )
    assert plans[0].job.images.patches == 32**2 and plans[0].peak == pytest.approx(measured, rel=0.15)
