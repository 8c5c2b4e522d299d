"""State-dict files as ColossalChat saves them, with LoRA layers built by loralib itself."""

import loralib
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import coati
from tests.support.models import plain_classifier, plain_lm, random_tokens
from tests.support.runs import PAIRS, PROMPTS, read_rows

TEXTS = ["My phone", "Have a lovely day. Write again if it persists."]
TOKENS = torch.tensor([random_tokens(12)])


def trained(model, rank=0, alpha=1):
    """`model` with other weights, and with unmerged loralib layers if `rank` is set."""
    torch.manual_seed(1)
    model.eval()
    for parent in list(model.modules()) if rank else []:
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear | Conv1D):
                flipped = isinstance(child, Conv1D)
                shape = child.weight.shape if flipped else child.weight.shape[::-1]
                options = {"fan_in_fan_out": flipped, "bias": child.bias is not None, "merge_weights": False}
                layer = loralib.Linear(*shape, r=rank, lora_alpha=alpha, **options)
                layer.weight, layer.bias = child.weight, child.bias
                setattr(parent, name, layer)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


class ChatRewardModel(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.model = AutoModel.from_pretrained(folder)
        self.value_head = nn.Linear(self.model(TOKENS).last_hidden_state.shape[-1], 1)

    def score(self, tokenizer, text):
        hidden = self.model(**tokenizer(f"{text}</s>", return_tensors="pt")).last_hidden_state
        return self.value_head(hidden)[:, :-1].mean().item()


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["gpt2", "bloom", "opt", "llama", "roberta", "deberta-v2"])
def test_a_reward_model_scores_as_it_did(tiny, tmp_path, family, rank):
    base = tiny.classifier(family) if "berta" in family else tiny.causal(family)
    model = trained(ChatRewardModel(base), rank)
    torch.save(model.state_dict(), tmp_path / "rm.pt")
    rows = [{"text": text} for text in TEXTS]
    got = coati.score(coati.ScoreConfig(rm_path=tmp_path / "rm.pt", rm_pretrain=base, dataset=rows, precision="fp32"))
    wanted = [model.score(AutoTokenizer.from_pretrained(base), text) for text in TEXTS]
    assert [row["score"] for row in got] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("saved", ["whole", "wrapped", "adapters"])
@pytest.mark.parametrize("family", ["gpt2", "bloom", "opt", "llama"])
def test_an_actor_gives_the_logits_that_it_did(tiny, tmp_path, family, saved):
    model = trained(plain_lm(tiny.causal(family)), rank=2, alpha=4)
    state = {f"model.{key}" if saved == "wrapped" else key: value for key, value in model.state_dict().items()}
    if saved == "adapters":
        model.load_state_dict(plain_lm(tiny.causal(family)).state_dict(), strict=False)
        state = loralib.lora_state_dict(model)
    torch.save(state, tmp_path / "actor.pt")
    files = {"pretrain": tiny.causal(family), "model_path": tmp_path / "actor.pt", "save_path": tmp_path / "run"}
    coati.train_sft(coati.SFTConfig(dataset=[{"text": "a b"}], lr=0, loralib_alpha=4, **files))
    assert_close(plain_lm(tmp_path / "run")(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_ppo_and_further_training_start_from_such_a_reward_model(tiny, tmp_path):
    base, model = tiny.causal("gpt2"), trained(ChatRewardModel(tiny.causal("gpt2")))
    torch.save(model.state_dict(), tmp_path / "rm.pt")
    sizes = {"num_episodes": 1, "experience_batch_size": 3, "max_new_tokens": 3, "precision": "fp32"}
    models = {"pretrain": base, "rm_pretrain": base, "rm_path": tmp_path / "rm.pt", "save_path": tmp_path / "ppo"}
    coati.train_ppo(coati.PPOConfig(prompt_dataset=PROMPTS, **models, **sizes))
    for row in read_rows(tmp_path / "ppo/samples.jsonl"):
        wanted = model.score(AutoTokenizer.from_pretrained(base), row["prompt"] + row["completion"])
        assert row["reward"] == pytest.approx(wanted, abs=1e-4)
    files = {"pretrain": base, "model_path": tmp_path / "rm.pt", "save_path": tmp_path / "more"}
    further = plain_classifier(coati.train_reward_model(coati.RewardConfig(dataset=PAIRS, lr=0, **files)).path)
    assert_close(further.score.weight, model.value_head.weight)
    assert_close(further.base_model.state_dict(), model.model.state_dict())


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("code", "tensors alone"), ("head", "no trained head"), ("family", "does not fit"), ("part", "does not fit")],
)
def test_a_file_that_runs_code_or_does_not_fit_is_refused(tiny, tmp_path, fault, message):
    state = ChatRewardModel(tiny.causal("opt" if fault == "family" else "gpt2")).state_dict()
    state.pop({"head": "value_head.weight", "part": "model.ln_f.bias"}.get(fault), None)
    torch.save({"x": RunsCode(tmp_path / "ran")} if fault == "code" else state, tmp_path / "rm.pt")
    with pytest.raises(coati.UserError, match=message):
        coati.score(coati.ScoreConfig(rm_path=tmp_path / "rm.pt", rm_pretrain=tiny.causal("gpt2"), dataset=PAIRS))
    assert not (tmp_path / "ran").exists()
