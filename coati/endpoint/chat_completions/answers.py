"""Replies and errors, as OpenAI's clients expect them."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from coati.data import Turn
from coati.data.parts import with_data_urls
from coati.endpoint.calls import Choice, Completion, Delta, Event, Refusal

Json = dict[str, Any]


def error_body(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


class Answer:
    """Writes the answer to one request, whole or as a stream."""

    def __init__(self, request: Mapping[str, Any], model: str) -> None:
        name = request["model"] if isinstance(request.get("model"), str) else model
        self.head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self.streams_usage = bool((request.get("stream_options") or {}).get("include_usage"))
        self._begun: set[int] = set()

    def whole(self, completion: Completion) -> Json:
        choices = [
            {"index": index, "message": sent_message(choice.turn), **self._ending(choice)}
            for index, choice in enumerate(completion.choices)
        ]
        return self.head | {"object": "chat.completion", "choices": choices, "usage": _usage(completion)}

    def streamed(self, event: Event) -> bytes:
        """Server-sent events."""
        if isinstance(event, Refusal):
            lines = [json.dumps(error_body(event))]
        else:
            head = self.head | {"object": "chat.completion.chunk"}
            lines = [json.dumps(head | chunk) for chunk in self._chunks(event)]
            lines += ["[DONE]"] * isinstance(event, Completion)
        return "".join(f"data: {line}\n\n" for line in lines).encode()

    def _chunks(self, event: Delta | Completion) -> Iterator[Json]:
        if isinstance(event, Delta):
            texts = {"content": event.content, "reasoning_content": event.reasoning}
            delta = {} if event.choice in self._begun else {"role": "assistant", "content": ""}
            self._begun.add(event.choice)
            if delta := delta | {name: text for name, text in texts.items() if text}:
                yield {"choices": [{"index": event.choice, "delta": delta, "finish_reason": None}]}
            return
        for index, choice in enumerate(event.choices):
            for place, call in enumerate(choice.turn.tool_calls):
                calls = {"tool_calls": [{"index": place, **_sent_call(call)}]}
                yield {"choices": [{"index": index, "delta": calls, "finish_reason": None}]}
            yield {"choices": [{"index": index, "delta": {}, **self._ending(choice)}]}
        if self.streams_usage:
            yield {"choices": [], "usage": _usage(event)}

    def _ending(self, choice: Choice) -> Json:
        return {"finish_reason": choice.finish_reason, "logprobs": _log_probs(choice)}


def sent_message(turn: Turn) -> Json:
    """A turn as it goes over the wire: its calls' arguments are strings, and its images are `data:` URLs."""
    message = with_data_urls(turn.message)
    if turn.tool_calls:
        message |= {"content": turn.content or None, "tool_calls": list(map(_sent_call, turn.tool_calls))}
    return message


def _sent_call(call: Mapping[str, Any]) -> Json:
    name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def _log_probs(choice: Choice) -> Json | None:
    if choice.token_texts is None:
        return None
    pairs = zip(choice.token_texts, choice.reply.log_probs, strict=True)
    return {"content": [{"token": text, "logprob": value, "bytes": None, "top_logprobs": []} for text, value in pairs]}


def _usage(completion: Completion) -> Json:
    read, written = completion.prompt_tokens, sum(len(choice.reply.tokens) for choice in completion.choices)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
