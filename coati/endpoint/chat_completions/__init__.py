"""OpenAI's chat completions. Another protocol needs the same two parts: a reader of requests, and an `Answer`."""

from coati.endpoint.chat_completions.answers import Answer, error_body, sent_message
from coati.endpoint.chat_completions.requests import read_call

__all__ = ["Answer", "error_body", "read_call", "sent_message"]
