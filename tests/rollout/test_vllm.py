"""Against real vLLM. `make vllm` runs these, in an environment of its own."""

import importlib.util
import os
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

import coati
from coati.assembly.builders import spec_of
from coati.batch import Row
from coati.distributed.workers import Subprocess
from coati.embedded.tokenizer import built_in_tokenizer
from coati.models import ActorNetwork, Source, Tuning
from coati.rollout import NativeRollout, Sampling, StopStrings
from coati.rollout.remote import RemoteRollout
from coati.rollout.vllm import VllmGenerator, VllmOptions
from coati.strategies.spec import OptimizerConfig
from tests.rollout.test_turns import Game
from tests.support import families
from tests.support.models import random_tokens
from tests.support.outside_agents import post
from tests.support.runs import PROMPTS, count_vowels, engine_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM: `make vllm`")

WIDE = {"hidden_size": 256}  # vLLM has kernels only for real head sizes
TOKENS = [random_tokens(length, seed) for seed, length in enumerate([1, 50, 7, 7, 19])]
SEEDS = range(len(TOKENS))


@pytest.fixture(autouse=True)
def private():
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_CPU_KVCACHE_SPACE="1")
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind")


@pytest.mark.parametrize(("family", "lora_rank", "tensor_parallel"), [("gpt2", 0, 1), ("llama", 4, 1), ("llama", 0, 2)])
def test_greedy_tokens_equal_the_native_ones_before_and_after_an_update(tiny, family, lora_rank, tensor_parallel):
    if 0 < torch.cuda.device_count() < tensor_parallel:
        pytest.skip("needs two GPUs")
    folder, tuning = tiny.causal(family, **WIDE, scale_attn_by_inverse_layer_idx=False), Tuning(lora_rank)
    actor = engine_of(ActorNetwork, folder, tuning, optimizer=OptimizerConfig(1, 1))
    options = VllmOptions(torch.float32, 100, tensor_parallel, 0.3, sleeps=torch.cuda.is_available())
    make = partial(VllmGenerator, spec_of(ActorNetwork, Source.open(folder, "--pretrain"), tuning), options)
    greedy, seen = Sampling(12, frozenset(range(2, 400, 19)), temperature=0), []
    with closing(Subprocess("vLLM", {})) as worker:
        rollout = RemoteRollout(actor, [worker], make)
        for _ in range(2):
            got, wanted = (each.generate(TOKENS, SEEDS, greedy) for each in (rollout, NativeRollout(actor)))
            assert [(reply.tokens, reply.ended) for reply in got] == [(r.tokens, r.ended) for r in wanted]
            seen.append([reply.tokens for reply in got])
            for weight in actor.trainable.values():
                weight.data += 0.05 * torch.randn_like(weight)
            actor.steps += 1
        warm = replace(greedy, temperature=0.7)
        replies = rollout.generate(TOKENS, SEEDS, warm)
    assert seen[0] != seen[1]
    rows = [Row.reply(prompt, reply.tokens) for prompt, reply in zip(TOKENS, replies, strict=True)]
    for reply, exact in zip(replies, actor.infer(rows, 0.7), strict=True):
        assert reply.log_probs == pytest.approx(exact.tolist(), abs=1e-2)


def test_a_checkpoint_with_a_vision_tower_plays_several_turns_and_stops_at_strings(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 100}
    sizes["initializer_range"] = 0.02  # with large embeddings, a tied head only repeats the last token
    folder, tuning = families.build("gemma3_mm", tmp_path, **sizes), Tuning(lora_rank=4)
    model = families.plain("gemma3_mm", folder)
    model.get_output_embeddings().weight.data[model.config.image_token_id] *= 50  # only the ban keeps it undrawn
    model.save_pretrained(folder)
    actor = engine_of(ActorNetwork, folder, tuning, optimizer=OptimizerConfig(1, 1))
    for weight in actor.trainable.values():
        weight.data += 0.05 * torch.randn_like(weight)
    options = VllmOptions(torch.float32, 200, 1, 0.3, sleeps=torch.cuda.is_available())
    make = partial(VllmGenerator, spec_of(ActorNetwork, Source.open(folder, "--pretrain"), tuning), options)
    stop_strings = StopStrings(["e", "t"], built_in_tokenizer())
    greedy = Sampling(30, frozenset(range(2, 400, 19)), temperature=0, stop_strings=stop_strings)

    def replies(rollout):
        game = Game()
        rollout.interact([turns[0] for turns in game.turns], greedy, game.respond)
        return game.flat()[1]

    with closing(Subprocess("vLLM", {})) as worker:
        got = replies(RemoteRollout(actor, [worker], make))
    wanted = replies(NativeRollout(actor))
    assert [(r.tokens, r.ended) for r in got] == [(r.tokens, r.ended) for r in wanted] and len(got) == 18
    for reply, native in zip(got, wanted, strict=True):
        assert reply.log_probs == pytest.approx(native.log_probs, abs=1e-2)
    assert any(reply.ended and reply.tokens[-1] not in greedy.stop_tokens for reply in got)


def test_an_agent_is_trained_on_the_tokens_that_vllm_drew(tiny, tmp_path):
    def solve(base_url, api_key, prompt):
        messages = [{"role": "user", "content": prompt}]
        messages += [post(base_url, api_key, messages=messages), {"role": "user", "content": "Go on."}]
        return count_vowels([prompt], [post(base_url, api_key, messages=messages)["content"]])[0]

    model = tiny.causal("llama", **WIDE, initializer_range=0.02, max_position_embeddings=256)
    settings = {"prompt_dataset": PROMPTS, "max_new_tokens": 6, "num_episodes": 15, "precision": "fp32"}
    config = coati.GRPOConfig(pretrain=model, agent=solve, rollout="vllm", lr=1e-3, save_path=tmp_path, **settings)
    first, *_, last = lines = coati.train_grpo(config).metrics
    gap = max(line["rollout_gap"] for line in lines)
    print(f"\nagent: reward {first['reward']:.2f} -> {last['reward']:.2f}; largest rollout_gap {gap:.1e}")
    assert last["reward"] > 1.5 * first["reward"] and gap < 0.01 and {line["turns"] for line in lines} == {2}


def test_a_short_ppo_run_learns(tiny, tmp_path):
    settings = {"prompt_dataset": PROMPTS, "reward_fn": count_vowels, "max_new_tokens": 6, "num_episodes": 15}
    model = tiny.causal("llama", **WIDE, initializer_range=0.02)
    config = coati.PPOConfig(pretrain=model, rollout="vllm", lr=1e-3, kl_coef=0, save_path=tmp_path, **settings)
    first, *_, last = lines = coati.train_ppo(config).metrics
    gap = max(line["rollout_gap"] for line in lines)
    print(f"\nreward {first['reward']:.2f} -> {last['reward']:.2f}; largest rollout_gap {gap:.1e}")
    assert last["reward"] > 1.5 * first["reward"] and gap < 0.05
