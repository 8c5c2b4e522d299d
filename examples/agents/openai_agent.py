"""An ordinary agent, written with the OpenAI SDK. It knows nothing of coati: see docs/own-agent.md."""

import json
import re

from openai import AsyncOpenAI

NUMBER = {"type": "integer", "description": "A number."}
PARAMETERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "multiply", "description": "Multiply.", "parameters": PARAMETERS}}]


def multiply(arguments: str) -> str:
    try:
        numbers = json.loads(arguments)
        return str(int(numbers["a"]) * int(numbers["b"]))
    except (KeyError, TypeError, ValueError):
        return "Give two whole numbers, a and b."


async def ask(client: AsyncOpenAI, messages: list) -> str:
    for _ in range(3):
        completion = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS, max_tokens=64)
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": multiply(call.function.arguments)})
    return ""


async def solve(base_url: str, api_key: str, prompt: list, answer: str) -> float:
    """Run the agent on one row, and say whether the last number in its reply is right."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        reply = await ask(client, prompt)
    return float(re.findall(r"\d+", reply)[-1:] == [answer])
