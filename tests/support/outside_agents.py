"""Agents as users write them. They import nothing of coati. Run as a program, this file is one too."""

import asyncio
import json
import os
import random
import sys
import time
import urllib.request

FUNCTIONS = {"add": lambda a, b: a + b, "negate": lambda a: -a}


def schema(name, *keys):
    properties = {
        key: {"type": "integer", "description": word} for key, word in zip(keys, ["One.", "Two."], strict=False)
    }
    parameters = {"type": "object", "properties": properties, "required": list(keys)}
    described = {"name": name, "description": f"{name.title()}.", "parameters": parameters}
    return {"type": "function", "function": described | {"return": {"type": "integer"}}}


TOOLS = [schema("add", "a", "b"), schema("negate", "a")]


def results(message):
    for call in message.get("tool_calls") or ():
        try:
            result = FUNCTIONS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        except (KeyError, TypeError):
            result = "error"
        yield {"role": "tool", "tool_call_id": call["id"], "content": str(result)}


def reward(messages):
    return ord((messages[-1].get("content") or " ")[-1]) % 10 / 10 + len(messages) / 10


def post(base_url, api_key, **body):
    """Without the openai package, which takes a second to import."""
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)["choices"][0]["message"]


def plain(base_url, api_key, prompt, pause=0.005):
    messages = prompt
    for turn in range(3):
        time.sleep(random.SystemRandom().random() * pause)  # so that calls come in another order each time
        messages.append(post(base_url, api_key, messages=messages, tools=TOOLS))
        if turn == 2 or not messages[-1].get("tool_calls"):
            return reward(messages)
        messages += results(messages[-1])


def slow(base_url, api_key, prompt):
    return plain(base_url, api_key, prompt, pause=0.3)


def costly(base_url, api_key, prompt, cost):
    """Its rewards are negative. Without a cost, it calls until it is refused, and fails."""
    post(base_url, api_key, messages=prompt)
    while not cost:
        post(base_url, api_key, messages=prompt)
    return -cost


async def solve(base_url: str, api_key: str, prompt: list, streams: bool = False, **row) -> float:
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages, request = prompt, {"model": "gpt-5", "temperature": 0, "seed": 1, "tools": TOOLS}
        for turn in range(3):
            if streams:
                message = await _streamed(
                    await client.chat.completions.create(messages=messages, stream=True, **request)
                )
            else:
                message = (
                    (await client.chat.completions.create(messages=messages, **request)).choices[0].message.to_dict()
                )
            messages.append(message)
            if turn == 2 or not message.get("tool_calls"):
                return reward(messages)
            messages += results(message)


async def streaming(base_url, api_key, prompt):
    return await solve(base_url, api_key, prompt, streams=True)


async def _streamed(chunks):
    message = {"role": "assistant", "content": "", "tool_calls": []}
    async for chunk in chunks:
        message["content"] += chunk.choices[0].delta.content or ""
        message["tool_calls"] += [call.to_dict() for call in chunk.choices[0].delta.tool_calls or ()]
    return message


async def in_framework(base_url, api_key, prompt, streams=False):
    """The final answer of an agent of OpenAI's Agents SDK, with its tracing off."""
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
    from openai import AsyncOpenAI

    @function_tool
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = Agent("adder", model=OpenAIChatCompletionsModel("any", client), tools=[add])
        options = {"max_turns": 3, "run_config": RunConfig(tracing_disabled=True)}
        if not streams:
            return (await Runner.run(agent, prompt, **options)).final_output
        result = Runner.run_streamed(agent, prompt, **options)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def wandering(base_url, api_key, prompt):
    """It makes a side call, a retry, two calls at once, and goes on from a summary. That is 7 calls in 5 rows."""

    def ask(*messages):
        return asyncio.to_thread(post, base_url, api_key, messages=list(messages), max_tokens=8)

    def user(text):
        return {"role": "user", "content": text}

    first = await ask(*prompt)
    await ask(user("Task 2. Go."))
    await ask(*prompt, first, user("Again 1."))
    second = await ask(*prompt, first, user("Again 1."))
    summary = [user("Task 3. Play.")]
    _, third = await asyncio.gather(ask(user("Task 4. Go.")), ask(*summary))
    return reward([second, await ask(*summary, third, user("Again 2."))])


if __name__ == "__main__":
    row = json.load(sys.stdin)
    print("Thinking.")
    print(plain(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], row["prompt"]))
