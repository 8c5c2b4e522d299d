import peft
import pytest
from transformers import AutoTokenizer

import coati
from coati.models import Actor
from tests.support.models import plain_lm
from tests.support.runs import PROMPTS


@pytest.mark.parametrize("is_loaded", [False, True])
def test_beside_an_adapter_that_is_trained_further_the_critic_gets_one_of_its_rank(tiny, tmp_path, is_loaded):
    base, trained = tiny.causal("llama"), {}
    adapted = peft.get_peft_model(plain_lm(base), peft.LoraConfig(r=3, target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter")
    start = {"pretrain": tmp_path / "adapter", "continue_adapter": True}
    if is_loaded:
        start = {"pretrain": Actor(adapted, AutoTokenizer.from_pretrained(base))}

    class Reader(coati.Callback):
        def on_step(self, step, metrics):
            weights = self.trainer.critic.network.named_parameters()
            trained.update({name: weight.shape for name, weight in weights if weight.requires_grad})

    sizes = {"num_episodes": 1, "experience_batch_size": 2, "train_batch_size": 2, "max_new_tokens": 2}
    settings = {"rm_path": tiny.classifier("llama"), "prompt_dataset": PROMPTS, "save_path": tmp_path / "run"}
    coati.train_ppo(coati.PPOConfig(**start, **sizes, **settings), [Reader()])
    assert {min(shape) for name, shape in trained.items() if "lora_" in name} == {3}
    assert all("lora_" in name or "value_head" in name for name in trained)
