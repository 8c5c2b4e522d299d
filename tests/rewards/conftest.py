import pytest

import coati
from tests.support.runs import PROMPTS

SMALL = {"prompt_dataset": PROMPTS, "precision": "fp32", "num_episodes": 2, "max_new_tokens": 5, "lr": 1e-3}
SMALL |= {"experience_batch_size": 4, "train_batch_size": 4, "num_update_steps": 1}


@pytest.fixture
def ppo(tiny, tmp_path_factory):
    def train(**settings):
        usual = {**SMALL, "pretrain": tiny.causal("gpt2"), "save_path": tmp_path_factory.mktemp("run")}
        return coati.train_ppo(coati.PPOConfig(**usual | settings))

    return train
