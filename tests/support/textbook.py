"""PPO as the papers write it: padded tensors, masks, plain transformers and plain torch. It uses nothing of coati."""

import copy

import torch
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.rnn import pad_sequence


def masked_mean(values, mask):
    return (values * mask).sum() / mask.sum()


class TextbookPPO:
    def __init__(self, actor, reward_model, config, stop_tokens):
        self.stop_tokens = stop_tokens
        self.actor, self.reference, self.config = actor, copy.deepcopy(actor), config.with_defaults()
        self.critic = copy.deepcopy(reward_model.base_model)
        self.head = torch.nn.Linear(reward_model.score.in_features, 1)
        self.head.load_state_dict({"weight": reward_model.score.weight, "bias": torch.zeros(1)})
        self.critic_weights = [*self.critic.parameters(), *self.head.parameters()]
        self.actor_optimizer = torch.optim.Adam(actor.parameters(), config.lr, eps=config.adam_eps)
        self.critic_optimizer = torch.optim.Adam(self.critic_weights, config.critic_lr, eps=config.adam_eps)

    def log_probs(self, model, tokens, attention, temperature):
        logits = model(tokens, attention_mask=attention).logits[:, :-1] / temperature
        return logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0], logits

    def values(self, tokens, attention):
        return self.head(self.critic(tokens, attention_mask=attention).last_hidden_state)[:, :-1, 0]

    def episode(self, prompts, replies, scores, minibatches, ptx=None):
        config = self.config
        rows = [torch.tensor(prompt + reply) for prompt, reply in zip(prompts, replies, strict=True)]
        tokens = pad_sequence(rows, batch_first=True)
        attention = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        mask = torch.zeros(len(rows), tokens.shape[1] - 1)
        for i, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
            mask[i, len(prompt) - 1 : len(row) - 1] = 1

        with torch.no_grad():
            old, logits = self.log_probs(self.actor, tokens, attention, config.temperature)
            kl = (old - self.log_probs(self.reference, tokens, attention, config.temperature)[0]) * mask
            old_values = self.values(tokens, attention) * mask
        rewards, advantages = -config.kl_coef * kl, torch.zeros_like(mask)
        for i, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
            score = max(-config.reward_clip, min(config.reward_clip, scores[i] * config.reward_scale))
            rewards[i, len(row) - 2] += score - config.missing_eos_penalty * (row[-1] not in self.stop_tokens)
            advantage = next_value = 0.0
            for t in reversed(range(len(prompt) - 1, len(row) - 1)):
                delta = rewards[i, t] + config.gamma * next_value - old_values[i, t]
                advantage = advantages[i, t] = delta + config.gamma * config.gae_lambda * advantage
                next_value = old_values[i, t]
        returns = advantages + old_values
        centred = advantages - masked_mean(advantages, mask)
        advantages = centred / (masked_mean(centred**2, mask) + 1e-8).sqrt()

        steps = []
        for batch in minibatches:
            ratio = (
                self.log_probs(self.actor, tokens[batch], attention[batch], config.temperature)[0] - old[batch]
            ).exp()
            free = ratio * advantages[batch]
            clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range) * advantages[batch]
            loss = policy = -masked_mean(torch.min(free, clipped), mask[batch])
            if ptx is not None:
                loss = (1 - config.ptx_coef) * policy + config.ptx_coef * self.actor(ptx, labels=ptx).loss
            values, limit = self.values(tokens[batch], attention[batch]), config.value_clip_range
            near = old_values[batch] + (values - old_values[batch]).clamp(-limit, limit)
            value = (
                masked_mean(torch.max((values - returns[batch]) ** 2, (near - returns[batch]) ** 2), mask[batch]) / 2
            )
            step = {
                "policy_loss": policy,
                "value_loss": value,
                "clip_fraction": masked_mean(clipped < free, mask[batch]),
            }
            step["grad_norm"] = self.step(loss, list(self.actor.parameters()), self.actor_optimizer)
            step["critic_grad_norm"] = self.step(value, self.critic_weights, self.critic_optimizer)
            steps.append(step)
        return {
            "reward": sum(scores) / len(scores),
            "kl": kl.sum(1).mean().item(),
            "entropy": masked_mean(torch.distributions.Categorical(logits=logits).entropy(), mask).item(),
            **{key: sum(step[key].item() for step in steps) / len(steps) for key in steps[0]},
        }

    def step(self, loss, weights, optimizer):
        optimizer.zero_grad()
        loss.backward()
        norm = clip_grad_norm_(weights, self.config.max_grad_norm)
        optimizer.step()
        return norm
