import json
import math
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

import coati
from coati.seeding import permutation
from coati.strategies import TrainingEngine
from coati.trainer import RLTrainer
from tests.support.models import CAUSAL, plain_classifier, plain_lm, weight_gap
from tests.support.runs import PROMPTS, count_vowels, read_rows
from tests.support.textbook import TextbookPPO

SMALL = {"prompt_dataset": PROMPTS, "precision": "fp32", "num_episodes": 2, "max_new_tokens": 6, "lr": 1e-3}
SMALL |= {"experience_batch_size": 6, "train_batch_size": 4, "reward_fn": count_vowels}


@pytest.fixture
def ppo(tiny, tmp_path):
    def train(family="gpt2", **settings):
        settings = {**SMALL, "pretrain": tiny.causal(family), "save_path": tmp_path / "run", **settings}
        train.config = coati.PPOConfig(**settings | ({"reward_fn": None} if "rm_path" in settings else {}))
        return coati.train_ppo(train.config)

    return train


@pytest.mark.parametrize(("family", "ptx"), [("gpt2", None), ("llama", "Have a lovely day")])
def test_ppo_equals_the_textbook(ppo, tiny, rollouts, family, ptx):
    stops = list(range(2, 400, 7))
    start, judge = tiny.causal(family, stops=stops), tiny.classifier(family)
    settings = {"temperature": 0.8, "gamma": 0.97, "gae_lambda": 0.9, "kl_coef": 0.3, "critic_lr": 2e-3}
    settings |= {"reward_scale": 2.0, "reward_clip": 2.5, "missing_eos_penalty": 0.7, "micro_batch_tokens": 30}
    settings |= {"pretrain_dataset": [{"text": ptx}], "ptx_coef": 0.3} if ptx else {}
    result = ppo(pretrain=start, rm_path=judge, **settings)
    tokenizer, scorer = AutoTokenizer.from_pretrained(start), plain_classifier(judge)
    textbook = TextbookPPO(plain_lm(start), scorer, ppo.config, stops)
    for step, ((prompts, replies), got) in enumerate(zip(rollouts, result.metrics, strict=True), 1):
        said = [
            prompt + reply[: -1 if reply[-1] in stops else None] for prompt, reply in zip(prompts, replies, strict=True)
        ]
        texts = tokenizer.batch_decode(said, skip_special_tokens=True)
        scores = [scorer(**tokenizer(f"{text}</s>", return_tensors="pt")).logits.item() for text in texts]
        orders = [list(permutation(6, 0, "minibatches", step, epoch)) for epoch in range(2)]
        minibatches = [part for order in orders for part in (order[:4], order[4:])]
        ptx_tokens = tokenizer(f"{ptx}</s>", return_tensors="pt")["input_ids"] if ptx else None
        wanted = textbook.episode(prompts, replies, scores, minibatches, ptx_tokens)
        assert {key: got[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    assert all(0 < line["eos_rate"] < 1 and line["clip_fraction"] > 0 for line in result.metrics), "too easy a case"
    assert weight_gap(plain_lm(result.path), textbook.actor, plain_lm(start)) < 1e-3


@pytest.mark.parametrize("family", CAUSAL)
def test_the_ratio_starts_at_one_and_kl_at_zero(ppo, family):
    first, second = ppo(family, temperature=0.6, top_k=40, top_p=0.9, grad_checkpoint=True).metrics
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"])
    assert first["first_ratio_error"] < 1e-4 and second["first_ratio_error"] < 1e-4


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_reference_is_the_policy_that_the_run_started_from(ppo, tiny, tmp_path, lora_rank):
    rows = [{"text": "Have a lovely day."}]
    config = coati.SFTConfig(
        pretrain=tiny.causal("gpt2"), dataset=rows, lora_rank=4, max_steps=9, save_path=tmp_path / "a"
    )
    first, second = ppo(pretrain=coati.train_sft(config).path / "adapter", lora_rank=lora_rank).metrics
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"])


def test_under_lora_no_second_copy_of_the_actor_is_made(ppo, monkeypatch):
    frozen, prepare = [], coati.strategies.Strategy.prepare
    monkeypatch.setattr(coati.strategies.Strategy, "prepare", lambda *a: frozen.append(len(a) == 2) or prepare(*a))
    ppo(lora_rank=4)
    assert frozen == [False, False]


def test_logged_kl_agrees_with_the_exact_kl(ppo, tiny):
    held_out = [{"prompt": "My phone"}] * 3000
    result = ppo(num_episodes=3, lr=3e-3, max_new_tokens=1, temperature=0.8, eval_dataset=held_out)
    tokens = AutoTokenizer.from_pretrained(result.path)("My phone", return_tensors="pt")
    new, old = ((plain_lm(f)(**tokens).logits[0, -1] / 0.8).log_softmax(-1) for f in (result.path, tiny.causal("gpt2")))
    exact = (new.exp() * (new - old)).sum().item()
    error = ((new.exp() * (new - old - exact) ** 2).sum() / 3000).sqrt().item()
    assert exact > 10 * error
    assert result.metrics[-1]["eval/kl"] == pytest.approx(exact, abs=3 * error)


@pytest.mark.parametrize("case", ["empty", "one token", "one sample"])
def test_the_shortest_replies_give_finite_numbers(ppo, tiny, case):
    settings = {"max_new_tokens": 1, "experience_batch_size": 1 if case == "one sample" else 6}
    if case == "empty":
        settings = {"pretrain": tiny.causal("gpt2", stops=range(1000))}
    result = ppo(rm_path=tiny.classifier("gpt2"), normalize_rewards=True, **settings)
    assert all(math.isfinite(value) for line in result.metrics for value in line.values())
    assert [(line["response_length"], line["eos_rate"]) for line in result.metrics] == [(1, case == "empty")] * 2
    assert all(weight.isfinite().all() for weight in plain_lm(result.path).parameters())


def test_a_reward_model_with_another_vocabulary_gets_text(ppo):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    samples = read_rows(ppo(rm_path=name, num_episodes=1).path / "samples.jsonl")
    inputs = AutoTokenizer.from_pretrained(name)(
        [s["prompt"] + s["completion"] for s in samples], padding=True, return_tensors="pt"
    )
    logits = plain_classifier(name)(**inputs).logits
    assert [sample["reward"] for sample in samples] == pytest.approx((logits[:, 1] - logits[:, 0]).tolist(), abs=1e-4)


def test_a_text_above_rm_max_len_is_shortened_with_one_warning(ppo, tiny, messages):
    model = tiny.classifier("gpt2", max_position_embeddings=8)
    assert ppo(rm_path=model, rm_max_len=8).metrics[-1]["non_finite_samples"] == 0
    assert messages.text.count("The reward model reads at most 8 tokens") == 1


def test_every_rollout_is_trained_on_as_often_as_the_flags_say(ppo, rollouts, monkeypatch):
    steps, step = {}, TrainingEngine.step

    def spy(self, batches, loss):
        steps.setdefault(self, []).append([tuple(row.tokens) for batch in batches for row in batch.rows])
        return step(self, batches, loss)

    monkeypatch.setattr(TrainingEngine, "step", spy)
    result = ppo(
        num_episodes=1, num_collect_steps=2, experience_batch_size=5, num_update_steps=3, micro_batch_tokens=20
    )
    sampled = Counter(tuple(prompt + reply) for prompt, reply in zip(*rollouts[0], strict=True))
    assert len(steps) == 2
    for model in steps.values():
        assert [len(rows) for rows in model] == [4, 4, 2] * 3
        assert Counter(row for rows in model for row in rows) == sampled + sampled + sampled
    assert result.metrics[0]["optimizer_steps"] == 9 and len(set(map(tuple, rollouts[0][0]))) == len(PROMPTS)


def test_a_non_finite_reward_is_reported_and_never_reaches_the_weights(ppo, messages):
    result = ppo(reward_fn=lambda prompts, completions: [math.nan, math.inf, None, 1.0, 2.0, 3.0])
    assert "left out 3 samples with a non-finite reward" in messages.text
    assert [(line["reward"], line["non_finite_samples"]) for line in result.metrics] == [(2, 3)] * 2
    assert all(weight.isfinite().all() for weight in plain_lm(result.path).parameters())


def test_a_run_with_no_finite_reward_fails_and_keeps_its_weights(ppo, tiny, tmp_path):
    with pytest.raises(coati.TrainingError, match="non-finite reward"):
        ppo(reward_fn=lambda prompts, completions: [math.nan] * 6, num_episodes=50)
    assert [line["reward"] for line in read_rows(tmp_path / "run/metrics.jsonl")] == [None] * 10
    torch.testing.assert_close(plain_lm(tmp_path / "run").state_dict(), plain_lm(tiny.causal("gpt2")).state_dict())


@pytest.mark.parametrize(
    ("given", "length", "stops"), [({}, 100, True), ({}, 1000, False), ({"max_kl": 100}, 1000, True)]
)
def test_the_default_limit_of_kl_grows_with_long_replies(ppo, monkeypatch, given, length, stops):
    summarize = RLTrainer.summarize
    monkeypatch.setattr(RLTrainer, "summarize", lambda *own: summarize(*own) | {"kl": 150, "response_length": length})
    assert bool(ppo(num_episodes=1, **given).stopped) == stops


def test_runaway_kl_stops_the_run_unless_the_penalty_is_off(ppo):
    settings = {"lr": 0.05, "max_kl": 2.0, "num_episodes": 4}
    result = ppo(**settings)
    assert len(result.metrics) == 2 and result.metrics[-1]["optimizer_steps"] == 0 and "max_kl" in result.stopped
    assert json.loads((result.path / "run.json").read_text())["status"] == "stopped"
    assert len(ppo(kl_coef=0.0, **settings).metrics) == 4


def test_the_adaptive_penalty_falls_below_its_target(ppo):
    assert [line["kl_coef"] for line in ppo(kl_target=50.0, kl_horizon=6).metrics] == pytest.approx([0.05, 0.04])


def test_a_reward_function_gets_the_other_columns_and_dialogues_as_in_trl(ppo):
    calls = []

    def reward(prompts, completions, answer, **others):
        calls.extend(zip(prompts, completions, answer, strict=True))
        return [0] * len(prompts)

    chat = [{"role": "user", "content": "b"}]
    ppo(prompt_dataset=[{"question": "a", "answer": "1"}, {"prompt": chat, "answer": "2"}], reward_fn=reward)
    assert {(repr(p), type(c), a) for p, c, a in calls} == {("'a'", str, "1"), (repr(chat), list, "2")}


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made inside it held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        has_storage = torch.is_tensor(result) and not result.is_mkldnn  # only rearranged weights have none
        if has_storage and (storage := result.untyped_storage()).nbytes() > 2**20:
            self.live = {key: size for key, size in self.live.items() if not key.expired()}
            self.live[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_peak_memory_does_not_grow_with_rollouts_times_vocabulary(ppo, tiny, monkeypatch):
    monkeypatch.setattr(coati.models.heads, "KEPT_LOGITS", 2**24)
    start, peaks = tiny.causal("llama", vocab_size=250_000, hidden_size=8, num_attention_heads=2), []
    for samples in (70, 210):
        sizes = {"experience_batch_size": samples, "train_batch_size": samples, "max_new_tokens": 2}
        with LiveBytes() as memory:
            ppo(pretrain=start, num_episodes=1, num_update_steps=1, **sizes)
        peaks.append(memory.peak)
    assert 2**26 < peaks[1] < 1.05 * peaks[0]
