"""Rows that share prefixes, tiny models of newer families, and one step on them in coati and in plain transformers."""

import json

import torch
from transformers import AutoConfig

from coati.assembly.builders import spec_of
from coati.batch import Row
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import ActorNetwork, Source
from coati.strategies import Loss, StrategyOptions, create_strategy
from coati.strategies.spec import OptimizerConfig
from tests.support.models import plain_log_probs, random_tokens

WINDOW = {"sliding_window": 6}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
CONFIGS = {
    "gpt2": {},
    "llama": {},
    "mistral": WINDOW,
    "gemma2": {**MIXED, "query_pre_attn_scalar": 1, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gpt_oss": {**MIXED, "num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.5},
    "deepseek_v3": {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "qwen3_moe": EXPERTS,
    "qwen3_next": {**EXPERTS, **LINEAR, "layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}

_PROMPT, _OTHER, _TURN = random_tokens(21), random_tokens(17), random_tokens(19)
GROUPS = [
    *([Row.reply(prompt, random_tokens(size))] for size in (3, 8) for prompt in (_PROMPT, _OTHER)),  # samples
    [Row.reply(_PROMPT, random_tokens(3))],  # the same one again
    [Row.reply(_TURN, random_tokens(5)), Row.reply(_TURN, random_tokens(4))],  # a pair
    # A dialogue, whose first row lies within the others, and is trained there too.
    [Row.reply(_OTHER, _TURN), Row.reply(_OTHER + _TURN, [5, 6]), Row.reply(_OTHER, [*_TURN, 7, 8, 9])],
    [Row.reply([4], random_tokens(9))],
]
ROWS = [row for group in GROUPS for row in group]


def source_of(family, **changes):
    tokenizer = built_in_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **{**sizes, **ids, **CONFIGS.get(family, {}), **changes})
    return Source(family, config, tokenizer, seed=0)


def row_loss(log_probs):
    """Not linear, so that a row's tokens must be its own."""
    return log_probs.mean().square() / len(ROWS)


def step(source, strategy="naive", budget=None, world=None, groups=GROUPS):
    """The loss, the gradient's norm, and how many tokens this rank computed with gradients."""
    strategy = create_strategy(strategy, world or World(), StrategyOptions("fp32", budget))
    engine, computed = strategy.prepare(spec_of(ActorNetwork, source), OptimizerConfig(lr=0, total_steps=1)), []
    engine.module.transformer.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: computed.append(inputs[0].numel() * torch.is_grad_enabled())
    )
    batches = engine.micro_batches(engine.share(groups))
    stats = engine.step(batches, lambda output, batch: Loss(sum(map(row_loss, batch.split(output)))))
    return stats.metrics["loss"], stats.grad_norm, sum(computed)


def plain_step(source, groups=GROUPS):
    """The loss, row by row, with transformers' balancing loss over one padded batch of all; the gradient's norm."""
    model, rows = source.load().eval(), [row for group in groups for row in group]
    loss = sum(row_loss(plain_log_probs(model, row)) for row in rows)
    if getattr(source.config, "output_router_logits", False):
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.tokens) for row in rows], True, 1)
        loss = loss + source.config.router_aux_loss_coef * model(tokens, (tokens != 1).long()).aux_loss
    loss.backward()
    return loss.item(), torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()


def steps_on_ranks(cases, folder):
    world = World.join()
    results = [
        step(source_of(family, **changes), name, budget, world, GROUPS[:count])
        for family, changes, name, budget, count in cases
    ]
    (folder / f"{world.rank}.json").write_text(json.dumps(results))
