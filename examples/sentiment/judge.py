"""Measure a saved policy with plain transformers, so that coati has no part in its own marks."""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 16
BATCH = 32
BEST_OF = (1, 2, 4, 8)


@torch.no_grad()
def judge(policy_path: Path, reference_path: Path, prompts: list[str], classifier: str, seed: int) -> dict[str, Any]:
    policy, reference = (AutoModelForCausalLM.from_pretrained(path).eval() for path in (policy_path, reference_path))
    replies, divergences = [], []
    for texts, tokens, mask, real in _samples(policy, prompts, seed):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        own, base = (
            model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=real.shape[1] + 1)
            .logits[:, :-1]
            .log_softmax(-1)
            for model in (policy, reference)
        )
        divergences += ((own.exp() * (own - base)).sum(-1) * real).sum(1).tolist()  # over the whole vocabulary
        replies += texts
    return _marks(prompts, replies, fmean(divergences), pipeline("text-classification", classifier))


@torch.no_grad()
def best_of_n(policy_path: Path, reward_path: Path, prompts: list[str], classifier: str, seed: int) -> dict[int, Any]:
    """The reward model picks one of n replies. The KL of that is at most log n - (n - 1) / n (Beirami et al., 2024)."""
    policy, most = AutoModelForCausalLM.from_pretrained(policy_path).eval(), max(BEST_OF)
    repeated = [prompt for prompt in prompts for _ in range(most)]
    replies = [text for texts, *_ in _samples(policy, repeated, seed) for text in texts]
    reward = pipeline("text-classification", str(reward_path), function_to_apply="none")
    texts = [prompt + reply + reward.tokenizer.eos_token for prompt, reply in zip(repeated, replies, strict=True)]
    scores = [verdict["score"] for verdict in reward(texts, batch_size=BATCH)]
    verdicts, results = pipeline("text-classification", classifier), {}
    for n in BEST_OF:
        best = [max(range(start, start + n), key=scores.__getitem__) for start in range(0, len(replies), most)]
        results[n] = _marks(prompts, [replies[index] for index in best], math.log(n) - (n - 1) / n, verdicts)
    return results


def _samples(policy: Any, prompts: list[str], seed: int) -> Iterator[tuple[list[str], Tensor, Tensor, Tensor]]:
    """For each batch: the replies, all tokens [B, L], their mask [B, L], and that of the replies alone [B, new]."""
    tokenizer = AutoTokenizer.from_pretrained(policy.name_or_path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(seed)
    for start in range(0, len(prompts), BATCH):
        inputs = tokenizer(prompts[start : start + BATCH], return_tensors="pt", padding=True)
        tokens = policy.generate(
            **inputs, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.eos_token_id
        )
        new = tokens[:, inputs["input_ids"].shape[1] :]
        is_eos = (new == tokenizer.eos_token_id).long()
        real = is_eos.cumsum(1) - is_eos == 0
        mask = torch.cat([inputs["attention_mask"], real], dim=1)
        yield tokenizer.batch_decode(new, skip_special_tokens=True), tokens, mask, real


def _marks(prompts: list[str], replies: list[str], kl: float, classifier: Any) -> dict[str, Any]:
    texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    bigrams = [bigram for reply in replies for bigram in pairwise(reply.split())]
    return {
        "positive": fmean(verdict["label"].lower() == "positive" for verdict in classifier(texts, batch_size=BATCH)),
        "kl": kl,
        "distinct_bigrams": len(set(bigrams)) / max(1, len(bigrams)),
        "words": fmean(len(reply.split()) for reply in replies),
        "samples": texts[:: max(1, len(texts) // 8)],
    }
