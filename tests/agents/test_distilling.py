import pytest
import torch
from transformers import AutoTokenizer

import coati
from coati.models import Actor
from tests.support.agents import ROWS, TOOLS
from tests.support.models import plain_lm, plain_log_probs
from tests.support.tool_file import Game
from tests.trainer.conftest import episodes, steps  # noqa: F401


@pytest.mark.parametrize(("template", "setting"), [("qwen2_5", {"tools": TOOLS}), ("qwen3", {"environment": Game})])
@pytest.mark.parametrize("kind", ["full", "sampled"])
def test_a_teacher_scores_every_turn_of_a_reply(callers, tmp_path, steps, episodes, template, setting, kind):  # noqa: F811
    start = callers[template]
    teacher = plain_lm(start).requires_grad_(False)
    teacher.lm_head.weight *= 0.7
    options = {"ratio": "reply", "loss_weighting": "reply", "num_update_steps": 2, "lr": 1e-4, "distill_loss": kind}
    options |= {"experience_batch_size": 4, "train_batch_size": 4, "max_new_tokens": 30, "micro_batch_tokens": 100}
    data = {"pretrain": start, "teacher": Actor(teacher, AutoTokenizer.from_pretrained(start)), "prompt_dataset": ROWS}
    coati.train_distill(
        coati.DistillConfig(**data, **options, **setting, num_episodes=1, precision="fp32", save_path=tmp_path)
    )
    [samples] = episodes
    assert max(len(own.turn_lengths if "tools" in setting else own.rows) for own in samples) > 1, "too easy a case"
    rewards = torch.tensor([own.reward for own in samples])
    earned = (rewards - rewards.mean()) / (rewards.std() + 1e-4) * ("environment" in setting)

    def log_probs(model, trajectory):
        return torch.cat([plain_log_probs(model, row) for row in trajectory.rows])

    def whole_kl(student, row):
        before = [index - 1 for index in row.trained]
        ours, theirs = (m(torch.tensor([row.tokens])).logits[0, before].log_softmax(1) for m in (student, teacher))
        return (ours.exp() * (ours - theirs)).sum(1)

    def loss(student):
        total = 0
        for own, standing in zip(samples, earned, strict=True):
            new, old = log_probs(student, own), log_probs(plain_lm(start), own).detach()
            advantage = (log_probs(teacher, own) - old) * (kind == "sampled") + standing
            if kind == "full":
                total += torch.cat([whole_kl(student, row) for row in own.rows]).mean() / 4
            ratio = (new - old).mean().exp().detach() * (new - new.detach()).exp()
            total -= torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() / 4
        return total

    for step in steps:
        step.assert_is(plain_lm(start), loss)
