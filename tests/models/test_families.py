"""Today's families go through every algorithm, with the losses and gradients of plain transformers and peft."""

import json
import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.nn.functional import logsigmoid
from torch.testing import assert_close
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoTokenizer

import coati
from coati.batch import Row, trial_batch
from coati.cli import main
from coati.models import ActorNetwork, Source, Tuning, export
from tests.support import families, models
from tests.support.forks import on_ranks
from tests.support.models import plain_log_probs
from tests.support.runs import ROOT, flags, read_rows, write_rows
from tests.support.worker import with_small_tiles

PAIRS = [
    {"instruction": "Where is my order?", "chosen": "It left today, and is on its way.", "rejected": "No idea."},
    {"instruction": "Hello", "chosen": "Good morning.", "rejected": "What do you want from me now?"},
]
ANSWERS = [{"instruction": row["instruction"], "output": row["chosen"]} for row in PAIRS]
ALWAYS = {("qwen3_5_mm", 2), ("gemma4_mm", 0), ("deepseek_v3", 2)}
CELLS = [
    pytest.param(name, rank, marks=() if (name, rank) in ALWAYS else pytest.mark.extra)
    for name in families.FAMILIES | families.OTHER_WRAPPERS
    for rank in (0, 2)
]


def conversation(prompt, answer=None):
    return [{"role": "user", "content": prompt}] + [{"role": "assistant", "content": answer}] * (answer is not None)


def plain_classifier(folder):
    """As the manual loads a reward model."""
    if type(AutoConfig.from_pretrained(folder)) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return models.plain_classifier(folder)
    exec(
        re.search(r"```python(.*?)```", (ROOT / "docs/models.md").read_text(), re.S)[1], names := {"__name__": __name__}
    )
    return names["load_reward_model"](folder)


class Cell:
    """One step at a rate of 0, so that the export is the model that the step saw, new head and adapter included."""

    def __init__(self, name, rank, folder):
        self.name, self.rank, self.folder = name, rank, folder
        start = families.build(name, folder / "start")
        self.settings = {"pretrain": start, "lora_rank": rank, "precision": "fp32", "lr": 0}

    def run(self, train, kind, **settings):
        result = train(kind(**self.settings, **settings, save_path=self.folder / kind.__name__))
        self.line, self.tokenizer = result.metrics[0], AutoTokenizer.from_pretrained(result.path)
        model = plain_classifier(result.path) if kind is coati.RewardConfig else families.plain(self.name, result.path)
        self.model = (
            PeftModel.from_pretrained(model, result.path / "adapter", is_trainable=True) if self.rank else model
        )

    def row(self, prompt, answer):
        context = self.tokenizer.apply_chat_template(conversation(prompt), add_generation_prompt=True)["input_ids"]
        whole = self.tokenizer.apply_chat_template(conversation(prompt, answer))["input_ids"]
        return Row.reply(context, whole[len(context) :])

    def sides(self):
        return [[self.row(pair["instruction"], pair[side]) for pair in PAIRS] for side in ("chosen", "rejected")]

    def sample(self, train, kind, **settings):
        """Two replies to one prompt, rewarded with 1 and 3. Returns each token's ratio and reward, and the rows."""
        replies = []

        def reward(completion_ids, **_):
            replies.extend(completion_ids)
            return [1, 3]

        sizes = {"num_episodes": 1, "num_update_steps": 1, "experience_batch_size": 2, "train_batch_size": 2}
        self.run(
            train, kind, prompt_dataset=[{"instruction": "Hi"}], reward_fn=reward, max_new_tokens=8, **sizes, **settings
        )
        context = self.tokenizer.apply_chat_template(conversation("Hi"), add_generation_prompt=True)["input_ids"]
        rows = [Row.reply(context, reply) for reply in replies]
        log_probs = torch.cat([plain_log_probs(self.model, row, temperature=1) for row in rows])
        assert self.line["first_ratio_error"] < 1e-4 and abs(self.line["kl"]) < 1e-4
        rewards = torch.tensor([1.0] * len(replies[0]) + [3.0] * len(replies[1]))
        return (log_probs - log_probs.detach()).exp(), rewards, rows

    def check(self, loss, key="loss"):
        loss.backward()
        norm = torch.cat(
            [weight.grad.flatten() for weight in self.model.parameters() if weight.grad is not None]
        ).norm()
        assert self.line[key] == pytest.approx(loss.item(), abs=1e-4)
        assert self.line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4) and norm > 0


@pytest.mark.parametrize(("name", "rank"), CELLS)
def test_each_algorithm_has_the_loss_and_the_gradient_of_plain_transformers(tmp_path, name, rank):
    cell = Cell(name, rank, tmp_path)

    cell.run(coati.train_sft, coati.SFTConfig, dataset=ANSWERS)
    cell.check(-torch.cat([plain_log_probs(cell.model, row) for row in cell.sides()[0]]).mean())

    cell.run(coati.train_reward_model, coati.RewardConfig, dataset=PAIRS)
    texts = [conversation(pair["instruction"], pair[side]) for side in ("chosen", "rejected") for pair in PAIRS]
    batch = cell.tokenizer.apply_chat_template(texts, padding=True, return_tensors="pt")
    chosen, rejected = cell.model(**batch).logits.view(2, -1)
    cell.check(-logsigmoid(chosen - rejected).mean())

    cell.run(coati.train_dpo, coati.DPOConfig, dataset=PAIRS, beta=0.1)
    chosen, rejected = (torch.stack([plain_log_probs(cell.model, row).sum() for row in side]) for side in cell.sides())
    cell.check(-logsigmoid(0.1 * ((chosen - rejected) - (chosen - rejected).detach())).mean())

    ratios, rewards, _ = cell.sample(coati.train_grpo, coati.GRPOConfig, group_size=2, advantage="leave_one_out")
    cell.check(-(ratios * 2 * (rewards - 2)).mean(), "policy_loss")

    ratios, rewards, rows = cell.sample(coati.train_ppo, coati.PPOConfig, gae_lambda=1, whiten_advantages=False)
    cell.check(-(ratios * rewards).mean(), "policy_loss")  # the critic starts at 0, so advantages are the rewards
    backbone = cell.model.get_decoder()
    hidden = torch.cat([backbone(torch.tensor([row.tokens]))[0][0, [i - 1 for i in row.trained]] for row in rows])
    to_head = torch.cat([rewards @ hidden, rewards.sum()[None]]) / len(rewards)
    assert cell.line["critic_grad_norm"] == pytest.approx(to_head.norm().item(), rel=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "lfm2"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_hybrid_keeps_packed_rows_apart_after_its_mode_has_changed(tmp_path, name, is_loaded):
    plain = families.plain(name, start := families.build(name, tmp_path))
    network = ActorNetwork(Source.of(plain if is_loaded else start, None, "--pretrain"))
    batch = trial_batch()
    wanted = torch.cat([plain_log_probs(plain, row) for row in batch.rows])
    for is_training in (True, False):
        assert_close(network.train(is_training)(batch), wanted, atol=1e-5, rtol=0)


@pytest.mark.extra
@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_zero3"])
def test_a_hybrid_a_wrapper_and_a_mixture_train_alike_in_shards(tmp_path, strategy):
    data = {
        "sft": write_rows(tmp_path / "answers.jsonl", ANSWERS),
        "reward": write_rows(tmp_path / "pairs.jsonl", PAIRS),
    }
    names = ("qwen3_5_text", "gemma3_mm", "qwen3_moe")
    starts = {name: families.build(name, tmp_path / name) for name in names}
    runs = [
        (name, *rest) for name in names for rest in (("sft", 0), ("reward", 2), ("dpo", 2), ("ppo", 0), ("grpo", 2))
    ]

    def command(name, algorithm, rank, ranks):
        settings = {"pretrain": starts[name], "lora_rank": rank, "precision": "fp32", "lr": 1e-3}
        settings |= {
            "save_path": tmp_path / f"{name}-{algorithm}-{ranks}",
            "strategy": strategy if ranks > 1 else "naive",
        }
        if algorithm in ("ppo", "grpo"):
            settings |= {"prompt_dataset": data["sft"], "rm_path": tmp_path / f"{name}-reward-1", "max_new_tokens": 4}
            settings |= {"num_episodes": 2, "experience_batch_size": 4 // ranks, "train_batch_size": 4 // ranks}
            settings |= {"group_size": 2} if algorithm == "grpo" else {}
        else:
            settings |= {"dataset": data.get(algorithm, data["reward"]), "batch_size": 2 // ranks, "max_steps": 2}
        return [algorithm, *flags(**settings)]

    for run in runs:
        main(command(*run, 1))
    on_ranks(2, with_small_tiles, [command(*run, 2) for run in runs])
    for name, algorithm, _ in runs:
        alone, sharded = (tmp_path / f"{name}-{algorithm}-{ranks}" for ranks in (1, 2))
        for wanted, got in zip(read_rows(alone / "metrics.jsonl"), read_rows(sharded / "metrics.jsonl"), strict=True):
            keys = [key for key in wanted if not key.startswith("time/")]
            assert [got[key] for key in keys] == pytest.approx([wanted[key] for key in keys], rel=1e-4, abs=2e-5), (
                sharded
            )
        assert_close(*(load_file(folder / "model.safetensors") for folder in (sharded, alone)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5_mm", "gemma3_mm", "gemma4_mm", *families.OTHER_WRAPPERS])
def test_a_multimodal_model_is_exported_whole_and_its_towers_are_never_parameters(tmp_path, name):
    start = families.build(name, tmp_path / "start")
    (start / "preprocessor_config.json").write_text('{"size": 28}')
    before = {key: weight.clone() for key, weight in load_file(start / "model.safetensors").items()}
    if name == "qwen3_5_mm":  # transformers does not load its head for speculative decoding
        before["mtp.fc.weight"] = torch.ones(2, 2, dtype=torch.bfloat16)
        save_file(before, start / "model.safetensors", {"format": "pt"})
    plain, network = families.plain(name, start), ActorNetwork(Source.open(start, "--pretrain"), Tuning())
    text = {*plain.get_decoder().parameters(), plain.lm_head.weight}
    assert sum(map(torch.numel, network.parameters())) == sum(map(torch.numel, text))
    doubled = [(key, 2 * weight) for key, weight in network.named_parameters()]
    export(network, doubled, tmp_path / "run", torch.bfloat16)
    after = load_file(tmp_path / "run/model.safetensors")
    assert after.keys() == before.keys() and {weight.dtype for weight in after.values()} == {torch.bfloat16}
    for old, new in zip(plain.parameters(), families.plain(name, tmp_path / "run").parameters(), strict=True):
        assert new.equal(2 * old if old in text else old)
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert config["architectures"] == [type(plain).__name__] and config["dtype"] == "bfloat16"
    assert (tmp_path / "run/preprocessor_config.json").read_text() == '{"size": 28}'
