"""OpenRLHF's remote-reward JSON: `query`, `prompts` and `labels` go out, and `rewards` come back.

`query` is in the actor's template, which a reward model may not share. So coati adds `conversations`, the same texts
turn by turn. Its own server prefers those, and others ignore them.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from coati.config.templates import template_kwargs
from coati.data import Conversation, Turn
from coati.rewards.base import conversation_of
from coati.rewards.checks import gold_of
from coati.trajectory import Trajectory

PATH = "/get_reward"
MOST_FIXED_CHARACTERS = 10**6  # in a conversation's tools, roles and calls, which shortening its text leaves whole


class Malformed(ValueError):
    """A request or a reply breaks the protocol. The message quotes nothing of it, because it may hold a secret."""


def write_request(trajectories: Sequence[Trajectory], tokenizer: PreTrainedTokenizerBase) -> bytes:
    templated = bool(tokenizer.chat_template)

    def text(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, skip_special_tokens=not templated, clean_up_tokenization_spaces=False)

    prompts = [text(trajectory.source.tokens) for trajectory in trajectories]
    replies = [text(trajectory.completion_ids) if templated else trajectory.text for trajectory in trajectories]
    request = {
        "query": [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)],
        "prompts": prompts,
        "labels": ["" if gold is None else gold for gold in (gold_of(item.columns) for item in trajectories)],
        "conversations": [_written(conversation_of(trajectory)) for trajectory in trajectories],
    }
    return json.dumps(request, default=str).encode()


def read_request(body: bytes) -> list[Conversation]:
    request = _object(body)
    queries, conversations = request.get("query"), request.get("conversations")
    if not isinstance(queries, list) or not all(map(_is_text, queries)):
        raise Malformed('"query" must be a list of texts')
    if conversations is None:
        return [Conversation((Turn("assistant", query),), "plain") for query in queries]
    if not isinstance(conversations, list) or len(conversations) != len(queries):
        raise Malformed('"conversations" must be a list as long as "query"')
    return list(map(_conversation, conversations))


def write_reply(rewards: Sequence[float]) -> dict[str, Any]:
    values = [reward if math.isfinite(reward) else None for reward in rewards]
    # A null alone means no opinion. `failed` tells coati's client to leave the trajectory out, as --rm_path would.
    failed = [index for index, value in enumerate(values) if value is None]
    return {"rewards": values, "scores": values, "extra_logs": {}} | ({"failed": failed} if failed else {})


def read_reply(body: bytes, count: int) -> list[float | None]:
    reply = _object(body, whole_numbers=float)
    rewards, failed = reply.get("rewards"), reply.get("failed")
    if count == 1 and isinstance(rewards, float):  # servers that are written for one sample at a time
        return [rewards]
    if not isinstance(rewards, list):
        raise Malformed('it has no list named "rewards"')
    if len(rewards) != count:
        raise Malformed(f"it has {len(rewards)} rewards for {count} texts")
    for index, reward in enumerate(rewards):
        if not isinstance(reward, float | None):
            raise Malformed(f"reward {index + 1} is a {type(reward).__name__}, not a number")
    failed = failed if isinstance(failed, list) else []
    return [math.nan if reward is None and index in failed else reward for index, reward in enumerate(rewards)]


def _object(body: bytes, whole_numbers: type = int) -> dict[str, Any]:
    try:
        value = json.loads(body, parse_int=whole_numbers)
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None
    if not isinstance(value, dict):
        raise Malformed("it is not a JSON object")
    return value


def _written(conversation: Conversation) -> dict[str, Any]:
    options = {"tools": list(conversation.tools), "template_kwargs": dict(conversation.template_kwargs)}
    given = {name: value for name, value in options.items() if value}
    return {"messages": conversation.messages, "style": conversation.style, **given}


def _conversation(item: Any) -> Conversation:
    try:
        turns, style = tuple(map(Turn.of, item["messages"])), item["style"]
    except (AttributeError, KeyError, TypeError):
        raise Malformed('a conversation needs "style", and "messages" with "role" and "content"') from None
    if not turns or not all(_is_text(text) for turn in turns for text in (turn.role, turn.content, turn.reasoning)):
        raise Malformed("a conversation needs at least one message, and each must hold text")
    if style not in ("plain", "dialogue", "transcript"):
        raise Malformed('"style" must be plain, dialogue or transcript')
    tools = item.get("tools") or []
    if not all(_is_objects(value) for value in (tools, *(turn.tool_calls or [] for turn in turns))):
        raise Malformed('"tools" and "tool_calls" must be lists of objects')
    try:
        options = template_kwargs(item.get("template_kwargs") or {})
    except ValueError:
        raise Malformed('"template_kwargs" must be an object of the template\'s own variables') from None
    if len(json.dumps([tools, options, [(turn.role, turn.extra) for turn in turns]])) > MOST_FIXED_CHARACTERS:
        raise Malformed(f"a conversation has more than {MOST_FIXED_CHARACTERS:,} characters beside its messages' text")
    return Conversation(turns, style, tuple(tools), options)


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_text(value: Any) -> bool:
    """Whether a tokenizer can take the value. JSON allows half of a surrogate pair, which none takes."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
