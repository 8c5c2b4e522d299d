"""A random Llama that calls a tool in every turn without any tuning, with its tool and its chat template.

A turn is a chain of steps: so many random words, the call, and EOS. Each token belongs to one step. A few of the
embedding's dimensions say which, no layer writes to them, and a few neurons of the last layer move them on by one step.
Every matrix keeps its size and stays dense, so the arithmetic is that of any model of this shape.
"""

import asyncio
import random
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import get_json_schema

from coati.errors import UserError
from coati.models import Source
from coati.tools.bench.workload import SPECIAL_WORDS, numerals, spelled

CALL = '<tool_call>{"name":"look_up","arguments":{}}</tool_call>'  # one token
WORDS = ("<user>", "<assistant>", "<tool>", "look_up", CALL)
FIRST_NUMERAL = len(SPECIAL_WORDS) + len(WORDS)
RESULT_TOKENS = 20  # with the template's three
SLOW_SECONDS = 0.1, 5.0  # the range of a slow tool's calls
MARGIN = 26.0  # in nats, of the next step's tokens over all others

TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for message in messages %}<{{ message.role }}> {{ (message.content or '') | trim }} {{ '' }}
    {%- for call in message.tool_calls or [] -%}
        <tool_call>{"name":"{{ call.function.name }}","arguments":{{ call.function.arguments | tojson }}}</tool_call>
    {%- endfor %} </s> {{ '' }}
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}"""
_CALLS = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": _CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "</s>", "content": "text"},
    },
}


def look_up() -> str:
    """Look something up."""
    return spelled(range(FIRST_NUMERAL, FIRST_NUMERAL + RESULT_TOKENS - 3))


async def solve(base_url: str, api_key: str, prompt: list[Any], turns: int, is_slow: bool) -> None:
    """The same task as an ordinary agent, with a client of its own."""
    from openai import AsyncOpenAI

    tools: list[Any] = [get_json_schema(look_up)]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range(1, turns + 1):
            completion = await client.chat.completions.create(model="policy", messages=prompt, tools=tools)
            prompt.append(message := completion.choices[0].message)
            for call in message.tool_calls or () if turn < turns else ():
                if is_slow:
                    await asyncio.sleep(random.Random(call.id).uniform(*SLOW_SECONDS))
                prompt.append({"role": "tool", "tool_call_id": call.id, "content": look_up()})


@dataclass(frozen=True)
class AgentSource(Source):
    turn_tokens: int = 0

    @staticmethod
    def wired(label: str, shape: PretrainedConfig, seed: int, turn_tokens: int) -> "AgentSource":
        if shape.model_type != "llama" or not shape.tie_word_embeddings:
            raise UserError(f"{label} cannot be wired to call a tool. Choose tiny-llama, smollm2-135m or llama-1b.")
        if not 3 <= turn_tokens <= shape.hidden_size // 2:
            raise UserError(f"A turn of {label} has 3 to {shape.hidden_size // 2} tokens. Change --max_new_tokens.")
        tokenizer = numerals(shape.vocab_size, WORDS)
        tokenizer.chat_template, tokenizer.response_template = TEMPLATE, RESPONSE_TEMPLATE
        return AgentSource(label, shape, tokenizer, seed, turn_tokens=turn_tokens)

    @torch.no_grad()
    def load(self, merged: bool = True) -> PreTrainedModel:
        model, last = super().load(merged), self.turn_tokens
        embeddings, layers = model.get_input_embeddings().weight, model.model.layers
        (size, width), steps = embeddings.shape, last + 1
        words = torch.arange(FIRST_NUMERAL, size)
        marks = torch.tensor(self.tokenizer.convert_tokens_to_ids(["<assistant>", CALL, "</s>"]))

        strength = MARGIN / width**0.5  # the last norm gives its output a length of that root
        embeddings[:, :steps] = 0
        embeddings[words, 1 + words % (last - 2)] = strength
        embeddings[marks, torch.tensor([0, last - 1, last])] = strength
        for layer in layers:
            layer.self_attn.o_proj.weight[:steps] = layer.mlp.down_proj.weight[:steps] = 0
        mlp = layers[-1].mlp
        mlp.gate_proj.weight[:last] = mlp.up_proj.weight[:last] = torch.eye(last, width)
        mlp.down_proj.weight[1:steps, :last] = 1000 * torch.eye(last)  # it drowns all else in the residual stream
        return model
