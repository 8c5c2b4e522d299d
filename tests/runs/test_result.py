"""A run's result hands back the trained model."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import coati
from tests.support.runs import ANSWERS, PAIRS


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_loaded_model_goes_in_and_the_trained_one_comes_out(tiny, tmp_path, lora_rank):
    loaded = AutoModelForCausalLM.from_pretrained(tiny.causal("llama"))
    settings = {"dataset": ANSWERS, "max_steps": 2, "lr": 0.01, "lora_rank": lora_rank, "save_path": tmp_path}
    result = coati.train_sft(coati.SFTConfig(pretrain=loaded, **settings))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert type(result.model) is type(loaded) and result.model is result.model
    assert result.model.get_parameter(name).equal(load_file(tmp_path / "model.safetensors")[name])
    assert not result.model.get_parameter(name).equal(loaded.get_parameter(name))
    prompt = result.tokenizer("Hello", return_tensors="pt")
    assert result.model.generate(**prompt, max_new_tokens=1).shape[1] == prompt.input_ids.shape[1] + 1


def test_a_reward_run_gives_a_classifier_in_the_dtype_of_its_export(tiny, tmp_path):
    settings = {"dataset": PAIRS, "max_steps": 1, "export_dtype": "bf16", "save_path": tmp_path}
    result = coati.train_reward_model(coati.RewardConfig(pretrain=tiny.causal("llama"), **settings))
    logits = result.model(**result.tokenizer("Hello", return_tensors="pt")).logits
    assert (logits.shape, logits.dtype) == ((1, 1), torch.bfloat16)
