"""Runs in which every row is as long as the flags allow, for holding `coati plan` against a measured peak."""

import random

import coati
from coati.embedded import helpdesk
from coati.planner.jobs import Machine, plans_of
from coati.tools.plan import models_of
from tests.support.runs import write_rows

# A command, a family, and flags. Lengths and budgets are in units of the test's own `length`.
SET_UPS = {
    "sft": ("sft", "llama", {"batch_size": 4}),
    "sft, accumulating": ("sft", "gpt2", {"batch_size": 8, "micro_batch_tokens": 4}),
    "reward, checkpointed": ("reward", "opt", {"batch_size": 4, "grad_checkpoint": True}),
    "dpo, LoRA": ("dpo", "llama", {"batch_size": 2, "lora_rank": 8}),
    "ppo": ("ppo", "gpt2", {"experience_batch_size": 8, "train_batch_size": 4}),
    "ppo, LoRA": ("ppo", "llama", {"experience_batch_size": 8, "train_batch_size": 4, "lora_rank": 8}),
    "grpo": ("grpo", "llama", {"experience_batch_size": 8, "train_batch_size": 8, "grad_checkpoint": True}),
    "sft, padded": ("sft", "bloom", {"batch_size": 4}),
}
RECIPES = {
    "sft": (coati.SFTConfig, coati.train_sft),
    "reward": (coati.RewardConfig, coati.train_reward_model),
    "dpo": (coati.DPOConfig, coati.train_dpo),
    "ppo": (coati.PPOConfig, coati.train_ppo),
    "grpo": (coati.GRPOConfig, coati.train_grpo),
}


class AfterEachStep(coati.Callback):
    """In RL, after each episode."""

    def __init__(self, command, action):
        setattr(self, "on_episode" if command in ("ppo", "grpo") else "on_step", lambda *_: action())


def sizes_of(family, width, layers, vocabulary, length):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": vocabulary, "initializer_range": 0.02}
    sizes |= {} if family == "bloom" else {"max_position_embeddings": length}
    heads = {"num_attention_heads": max(4, width // 64)}
    own = {
        "llama": {"intermediate_size": 3 * width},
        "opt": {"ffn_dim": 4 * width, "word_embed_proj_dim": width, "init_std": 0.02},
    }
    return sizes | heads | own.get(family, {})


def planned_run(set_up, tiny, folder, world, memory, precision, *, length, reply, **sizes):
    """The plan, and a function that trains for two steps and calls its argument after each."""
    command, family, flags = set_up
    sizes, words, draw = (
        sizes_of(family, length=length, **sizes),
        " ".join(helpdesk.phrases()).split(),
        random.Random(0),
    )

    def text(count):
        return " ".join(draw.choices([word for word in words if word.isalpha()], k=count))

    settings = {"pretrain": tiny.causal(family, **sizes), "save_path": folder / "run", "precision": precision, **flags}
    settings |= {"micro_batch_tokens": length * flags.get("micro_batch_tokens", 16), "compile": False}
    if command in ("ppo", "grpo"):
        rows = [{"prompt": text(length)} for _ in range(16)]
        settings |= {"prompt_dataset": write_rows(folder / "rows.jsonl", rows), "num_episodes": 2}
        settings |= {"max_input_len": length - reply, "max_new_tokens": reply, "num_update_steps": 1}
        settings["rm_path"] = tiny.classifier(family, **sizes)
    else:
        answers = ["completion"] if command == "sft" else ["chosen", "rejected"]
        rows = [{"prompt": text(1)} | {name: " " + text(length - 4) for name in answers} for _ in range(16)]
        settings |= {"dataset": write_rows(folder / "rows.jsonl", rows), "max_steps": 2, "max_len": length}
    kind, train = RECIPES[command]
    config = kind(**settings)
    return next(plans_of(models_of(config), config, Machine(world, memory)))[1], lambda action: train(
        config, [AfterEachStep(command, action)]
    )
