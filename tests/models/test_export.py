"""What a run leaves loads in plain transformers and peft, and means the same there."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import coati
from coati.batch import Row
from coati.models import ActorNetwork, Source, Tuning, export
from coati.strategies.spec import OptimizerConfig
from tests.support.losses import LikelihoodLoss
from tests.support.models import CLASSIFIERS, plain_classifier, plain_lm, random_tokens
from tests.support.runs import ANSWERS, PAIRS, PROMPTS, engine_of

TOKENS = torch.tensor([random_tokens(12)])
QUICK = {"precision": "fp32", "lr": 1e-2, "batch_size": 4}


def named_base(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", CLASSIFIERS)
def test_a_reward_model_scores_alike_in_evaluation_after_a_reload_and_in_transformers(
    tiny, tmp_path, family, lora_rank
):
    is_encoder = family in ("roberta", "deberta-v2", "bert")
    start = tiny.classifier(family, num_labels=2) if is_encoder else tiny.causal(family, pad_token_id=None)
    config = coati.RewardConfig(
        pretrain=start, dataset=PAIRS, eval_dataset=PAIRS, lora_rank=lora_rank, save_path=tmp_path, **QUICK
    )
    held_out = coati.train_reward_model(config).metrics[-1]
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path), plain_classifier(tmp_path)
    assert model.config.pad_token_id == tokenizer.pad_token_id not in (None, tokenizer.eos_token_id)
    chats = [
        [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row[side]}]
        for row in PAIRS
        for side in ("chosen", "rejected")
    ]
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    wanted = model(**inputs).logits.view(-1, 2)
    margins = wanted[:, 0] - wanted[:, 1]
    assert held_out["eval/loss"] == pytest.approx(-margins.sigmoid().log().mean().item(), abs=1e-4)
    assert held_out["eval/accuracy"] == pytest.approx((margins > 0).float().mean().item())
    for folder in [tmp_path, tmp_path / "adapter"][: 1 + bool(lora_rank)]:
        rows = coati.score(coati.ScoreConfig(rm_path=folder, dataset=PAIRS, batch_size=3, precision="fp32"))
        assert_close(torch.tensor([[r["chosen_score"], r["rejected_score"]] for r in rows]), wanted, atol=1e-4, rtol=0)
    if lora_rank:
        base = AutoModelForSequenceClassification.from_pretrained(
            named_base(tmp_path / "adapter"), config=model.config, ignore_mismatched_sizes=True
        )
        adapted = PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
        assert_close(adapted(**inputs).logits.view(-1, 2), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("start", ["folder", "random", "adapter", "bf16"])
def test_an_adapter_on_the_base_that_it_names_equals_the_merged_export(tiny, tmp_path, start):
    settings = {**QUICK, "dataset": ANSWERS, "lora_rank": 4, "pretrain": tiny.causal("gpt2")}
    if start == "random":
        settings |= {"pretrain": None, "model": "roberta"}
    elif start == "adapter":
        settings["pretrain"] = (
            coati.train_sft(coati.SFTConfig(save_path=tmp_path / "first", **settings)).path / "adapter"
        )
    elif start == "bf16":
        settings["precision"] = "bf16"
    path = coati.train_sft(coati.SFTConfig(save_path=tmp_path / "run", **settings)).path
    merged, base = plain_lm(path)(TOKENS).logits, plain_lm(named_base(path / "adapter"))
    assert (base(TOKENS).logits - merged).abs().max() > 0.01
    assert_close(PeftModel.from_pretrained(base, path / "adapter").eval()(TOKENS).logits, merged, atol=1e-4, rtol=0)
    assert_close(Source.open(path / "adapter", "--pretrain").load()(TOKENS).logits, merged, atol=1e-4, rtol=0)


def test_a_language_models_adapter_starts_a_reward_model(tiny, tmp_path):
    config = coati.SFTConfig(
        pretrain=tiny.causal("gpt2"), dataset=ANSWERS, lora_rank=4, save_path=tmp_path / "a", **QUICK
    )
    sft = coati.train_sft(config).path
    coati.train_reward_model(
        coati.RewardConfig(pretrain=sft / "adapter", dataset=PAIRS, lr=0, save_path=tmp_path / "b")
    )
    assert_close(plain_classifier(tmp_path / "b").base_model.state_dict(), plain_lm(sft).base_model.state_dict())


def test_the_weights_survive_if_the_starting_model_vanishes_during_the_run(tiny, tmp_path):
    start = shutil.copytree(tiny.causal("gpt2"), tmp_path / "start")
    sizes = {"num_episodes": 1, "experience_batch_size": 2, "max_new_tokens": 2, "prompt_dataset": PROMPTS}

    def reward(prompts, completions):
        shutil.rmtree(start)
        return [0, 1]

    with pytest.raises(coati.TrainingError, match=r"trained_weights\.pt"):
        coati.train_ppo(coati.PPOConfig(pretrain=start, reward_fn=reward, save_path=tmp_path / "run", **sizes))
    assert len(torch.load(tmp_path / "run/trained_weights.pt")) == len(list(plain_lm(tiny.causal("gpt2")).parameters()))


def test_train_evaluate_save_train_equals_training_straight_through(tiny, tmp_path):
    folder, row, results = tiny.causal("gpt2"), Row.reply([5], random_tokens(9)), []
    for interrupted in (False, True):
        engine = engine_of(ActorNetwork, folder, Tuning(4), optimizer=OptimizerConfig(1e-2, 4))
        for _ in range(4):
            engine.step(engine.micro_batches([[row]]), LikelihoodLoss(9))
            if interrupted:
                engine.evaluate(engine.micro_batches([[row]]), LikelihoodLoss(9))
                export(ActorNetwork(engine.module.source, Tuning(4)), dict(engine.named_weights()), tmp_path)
        results.append(engine.module.state_dict())
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_ppo_leaves_fp32_weights_its_config_as_it_was_and_a_critic(tiny, tmp_path, lora_rank):
    sizes = {"num_episodes": 1, "experience_batch_size": 4, "max_new_tokens": 4, "lora_rank": lora_rank}
    models = {"pretrain": tiny.causal("opt"), "rm_path": tiny.classifier("opt")}
    coati.train_ppo(coati.PPOConfig(prompt_dataset=PROMPTS, save_path=tmp_path, precision="fp32", **models, **sizes))
    assert {weight.dtype for weight in load_file(tmp_path / "model.safetensors").values()} == {torch.float32}
    assert plain_lm(tmp_path).config.dropout == 0.5
    critic, report = AutoModel.from_pretrained(tmp_path / "critic", output_loading_info=True)
    assert not report["missing_keys"]
    head = load_file(tmp_path / "critic/value_head.safetensors")["weight"]
    assert head.shape == (1, critic(TOKENS).last_hidden_state.shape[-1])
    assert 0 < (head - plain_classifier(models["rm_path"]).score.weight).abs().max() < 0.01
