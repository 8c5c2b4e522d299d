"""What a client asks of the model, and what it gets back, whichever protocol the client speaks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from coati.data import Conversation, Turn
from coati.rollout import Reply

FinishReason = Literal["stop", "length", "tool_calls"]


class Refusal(Exception):
    """A call that gets an error in place of a reply. `param` names the part of the request that is at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @staticmethod
    def of_key() -> "Refusal":
        message = "The API key is not valid. An agent's key ends with its trajectory."
        return Refusal(message, code="invalid_api_key", status=401)


@dataclass(frozen=True)
class Call:
    """One request for the next message of a conversation."""

    conversation: Conversation
    choices: int = 1  # how many replies are drawn
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    reads_calls: bool = True  # otherwise a reply is plain text, even if tools are shown
    forced_tools: tuple[str, ...] = ()  # the reply must call one of these
    parallel_tool_calls: bool = True
    streams: bool = False
    with_log_probs: bool = False
    # Only a server heeds these two. In training the run decides.
    drawing: Mapping[str, float] = field(default_factory=dict)  # any of temperature, top_k and top_p
    seed: int | None = None


class Delta(NamedTuple):
    """More of a reply that is being streamed."""

    choice: int
    content: str = ""
    reasoning: str = ""


class Choice(NamedTuple):
    """A finished reply."""

    turn: Turn
    finish_reason: FinishReason
    reply: Reply
    token_texts: list[str] | None  # only for a call that wants log-probs


class Completion(NamedTuple):
    choices: list[Choice]
    prompt_tokens: int


Event = Delta | Completion | Refusal  # a call gets any number of deltas, and then one of the others
