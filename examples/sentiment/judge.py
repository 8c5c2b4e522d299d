"""Measure a saved policy with plain transformers, so that coati has no part in its own marks."""

from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 16
BATCH = 32


@torch.no_grad()
def judge(policy_path: Path, reference_path: Path, prompts: list[str], classifier: str, seed: int) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(policy_path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    policy, reference = (AutoModelForCausalLM.from_pretrained(path).eval() for path in (policy_path, reference_path))
    torch.manual_seed(seed)
    replies, divergences = [], []
    for start in range(0, len(prompts), BATCH):
        inputs = tokenizer(prompts[start : start + BATCH], return_tensors="pt", padding=True)
        tokens = policy.generate(
            **inputs, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.eos_token_id
        )
        new = tokens[:, inputs["input_ids"].shape[1] :]
        is_eos = (new == tokenizer.eos_token_id).long()
        real = is_eos.cumsum(1) - is_eos == 0
        mask = torch.cat([inputs["attention_mask"], real], dim=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        own, base = (
            model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=new.shape[1] + 1)
            .logits[:, :-1]
            .log_softmax(-1)
            for model in (policy, reference)
        )
        divergences += ((own.exp() * (own - base)).sum(-1) * real).sum(1).tolist()  # over the whole vocabulary
        replies += tokenizer.batch_decode(new, skip_special_tokens=True)
    texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    verdicts = pipeline("text-classification", classifier)(texts, batch_size=BATCH)
    bigrams = [bigram for reply in replies for bigram in pairwise(reply.split())]
    return {
        "positive": fmean(verdict["label"].lower() == "positive" for verdict in verdicts),
        "kl": fmean(divergences),
        "distinct_bigrams": len(set(bigrams)) / max(1, len(bigrams)),
        "words": fmean(len(reply.split()) for reply in replies),
        "samples": texts[:: max(1, len(texts) // 8)],
    }
