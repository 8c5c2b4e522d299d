"""Against plain transformers: one sample at a time, and no cache. Only the sampler's noise is coati's."""

import asyncio
import copy
import inspect
import json
import re
from contextlib import suppress
from statistics import fmean, stdev

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from transformers import AutoTokenizer

import coati
from coati.models import Actor, Critic
from coati.rollout import Sampling
from coati.rollout.sampler import sample
from coati.seeding import derive
from coati.strategies import create_strategy
from coati.trainer import GRPOTrainer, PPOTrainer
from tests.support.agents import ROWS, TOOLS
from tests.support.models import plain_lm, weight_gap
from tests.support.tool_file import Game, last_digit

TEMPERATURE, KL, SAMPLES = 0.8, 0.3, 6
USUAL = {"temperature": TEMPERATURE, "kl_coef": KL, "lr": 1e-3, "num_episodes": 2, "num_update_steps": 1}
USUAL |= {"experience_batch_size": SAMPLES, "train_batch_size": SAMPLES, "max_new_tokens": 40, "precision": "fp32"}


def write(model, context, seed, end):
    reply = []
    while end not in reply and len(reply) < USUAL["max_new_tokens"]:
        logits = model(torch.tensor([context + reply])).logits[:, -1]
        place = torch.tensor([len(context + reply)])
        reply += sample(logits, torch.tensor([seed]), place, Sampling(1, frozenset(), TEMPERATURE)).tokens.tolist()
    return reply


def encoded(tokenizer, messages, tools=None):
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]


def calls_in(text):
    for found in re.findall(r"(?s)<tool_call>(.*?)</tool_call>", text):
        with suppress(ValueError):
            yield json.loads(found)


def run(call):
    try:
        result = {tool.__name__: tool for tool in TOOLS}[call["name"]](**call["arguments"])
    except KeyError:
        return {"error": f"Tool {call['name']} not found. The tools are: add, negate."}
    except TypeError as error:
        return {"error": str(error)}
    return asyncio.run(result) if inspect.isawaitable(result) else result


def use_tools(model, tokenizer, row, seeds):
    """Qwen 2.5 keeps history, so tokens are only ever appended. Gives each turn's context and reply, and rewards."""
    context, turns, messages = encoded(tokenizer, row["prompt"], TOOLS), [], []
    for seed in seeds[:3]:
        turns.append((context, reply := write(model, context, seed, tokenizer.eos_token_id)))
        text = tokenizer.decode(reply, skip_special_tokens=True)
        said = re.sub(r"(?s)<think>.*?(</think>|\Z)", "", text)  # a call inside a thought is none
        results = [run(call) for call in calls_in(said)]
        messages.append({"content": "" if results else text})
        if said.count("<tool_call>") > len(results):
            results.append({"error": "The tool call is malformed."})
        if not results or len(turns) == 3 or reply[-1] != tokenizer.eos_token_id:
            break
        messages += [{"content": result} for result in results]
        answer = "".join(f"\n<tool_response>\n{result}\n</tool_response>" for result in results)
        answer = f"\n<|im_start|>user{answer}<|im_end|>\n<|im_start|>assistant\n"
        context = context + reply + tokenizer.encode(answer)
    return turns, [0.0] * (len(turns) - 1) + last_digit([messages])


def play_game(model, tokenizer, row, seeds):
    """Qwen 3 drops earlier thoughts, so each turn's context comes from the template."""
    game, turns, rewards = Game(), [], []
    messages = [{"role": "user", "content": row["prompt"][0]["content"] + game.reset(row["start"])}]
    for seed in seeds:
        context = encoded(tokenizer, messages)
        turns.append((context, reply := write(model, context, seed, tokenizer.eos_token_id)))
        observation, reward, done = game.step(text := tokenizer.decode(reply, skip_special_tokens=True))
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": observation}]
        rewards.append(reward)
        if done:
            return turns, rewards


def log_probs(model, turns):
    parts = []
    for context, reply in turns:
        logits = model(torch.tensor([context + reply])).logits[0, len(context) - 1 : -1]
        parts.append((logits / TEMPERATURE).log_softmax(-1)[range(len(reply)), reply])
    return torch.cat(parts)


def values(critic, turns):
    body, head = critic
    states = [body(torch.tensor([a + b])).last_hidden_state[0, len(a) - 1 : -1] for a, b in turns]
    return head(torch.cat(states))[:, 0]


def gae(rewards, values, gamma=0.9, lam=0.8):
    advantages, advantage, following = [], 0.0, 0.0
    for reward, value in zip(rewards.tolist()[::-1], values.tolist()[::-1], strict=True):
        advantage = reward + gamma * following - value + gamma * lam * advantage
        advantages, following = [advantage, *advantages], value
    return torch.tensor(advantages)


def step(loss, module, optimizer):
    optimizer.zero_grad()
    loss.backward()
    norm = clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()
    return norm.item()


def recording(kind, episodes):
    class Recording(kind):
        def update(self, trajectories, watch):
            episodes.append(trajectories)
            return super().update(trajectories, watch)

    return Recording


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.parametrize("task", ["tools", "game"])
def test_tokens_log_probs_advantages_and_updates_equal_the_textbooks(callers, tmp_path, algorithm, task):
    folder, play = (callers["qwen2_5"], use_tools) if task == "tools" else (callers["qwen3"], play_game)
    settings = {"tools": TOOLS, "max_turns": 3, "reward_fn": last_digit} if task == "tools" else {"environment": Game}
    settings |= USUAL | {"save_path": tmp_path, "prompt_dataset": ROWS, "reward_scale": 2.0}
    strategy, episodes = create_strategy("naive"), []
    if algorithm == "grpo":
        trainer = recording(GRPOTrainer, episodes)(
            strategy, Actor(folder), config=coati.GRPOConfig(group_size=3, **settings)
        )
    else:
        config = coati.PPOConfig(gamma=0.9, gae_lambda=0.8, **settings)
        trainer = recording(PPOTrainer, episodes)(strategy, Actor(folder), Critic(folder), config=config)
    result = trainer.fit()

    policy, reference, tokenizer = plain_lm(folder), plain_lm(folder), AutoTokenizer.from_pretrained(folder)
    critic = torch.nn.ModuleList([copy.deepcopy(policy.model), torch.nn.Linear(48, 1)])
    for weight in critic[1].parameters():
        torch.nn.init.zeros_(weight)
    optimizer, critic_optimizer = (torch.optim.Adam(each.parameters(), 1e-3, eps=1e-6) for each in (policy, critic))
    for number, (ours, metrics) in enumerate(zip(episodes, result.metrics, strict=True), 1):
        seed = derive(0, "episode", number)
        with torch.no_grad():
            seeds = [[derive(seed, i), derive(seed, i, 1), derive(seed, i, 2)] for i in range(SAMPLES)]
            played = [play(policy, tokenizer, ROWS[own.columns["start"] - 1], seeds[own.index]) for own in ours]
            old, base = ([log_probs(model, turns) for turns, _ in played] for model in (policy, reference))
            old_values = [values(critic, turns) for turns, _ in played]

        if algorithm == "grpo":
            scores = [2 * sum(rewards) for _, rewards in played]
            groups = [scores[:3]] * 3 + [scores[3:]] * 3
            standings = [
                (score - fmean(group)) / (stdev(group) + 1e-4) for score, group in zip(scores, groups, strict=True)
            ]
            advantages = torch.cat(
                [torch.full_like(own, standing) for own, standing in zip(old, standings, strict=True)]
            )
        else:
            estimates = []
            for (turns, rewards), own, start, value in zip(played, old, base, old_values, strict=True):
                paid = [
                    [0.0] * (len(reply) - 1) + [2 * reward] for (_, reply), reward in zip(turns, rewards, strict=True)
                ]
                estimates.append(gae(torch.cat(list(map(torch.tensor, paid))) - KL * (own - start), value))
            advantages = torch.cat(estimates)
            returns = advantages + torch.cat(old_values)
            advantages = (advantages - advantages.mean()) / (advantages.var(correction=0) + 1e-8).sqrt()
            error = torch.cat([values(critic, turns) for turns, _ in played]) - returns
            norm = step(error.square().mean() / 2, critic, critic_optimizer)
            assert metrics["critic_grad_norm"] == pytest.approx(norm, rel=1e-3)

        for own, (turns, rewards) in zip(ours, played, strict=True):
            trained = [(row.tokens[:index], row.tokens[index]) for row in own.rows for index in row.trained]
            assert trained == [
                (context + reply[:i], token) for context, reply in turns for i, token in enumerate(reply)
            ]
            thoughts = sum("<think>" in tokenizer.decode(reply) for _, reply in turns[:-1])
            assert len(own.rows) == 1 + thoughts * (task == "game")
            assert own.reward == pytest.approx(sum(rewards))
        torch.testing.assert_close(torch.cat([own.log_probs for own in ours]), torch.cat(old), atol=1e-4, rtol=0)
        torch.testing.assert_close(torch.cat([own.advantages for own in ours]), advantages, atol=1e-3, rtol=0)

        new = torch.cat([log_probs(policy, turns) for turns, _ in played])
        losses, gap = -advantages * (new - torch.cat(old)).exp(), torch.cat(base) - new
        losses = losses + KL * (gap.exp() - gap - 1) * (algorithm == "grpo")
        assert metrics["grad_norm"] == pytest.approx(step(losses.mean(), policy, optimizer), rel=1e-3)
        assert metrics["kl"] == pytest.approx((torch.cat(old) - torch.cat(base)).sum().item() / SAMPLES, abs=1e-3)
        assert metrics["response_length"] == pytest.approx(len(new) / SAMPLES)
        assert metrics["turns"] == pytest.approx(fmean(len(turns) for turns, _ in played)) and metrics["turns"] > 1.3
    assert any(len(own.rows) > 1 for own in episodes[0]) == (task == "game")
    assert weight_gap(plain_lm(tmp_path), policy, reference) < 1e-3
