"""Rewards over HTTP: the client behind --reward_url, and the messages that it exchanges with a server.

They are OpenRLHF's remote-reward JSON: `query`, `prompts` and `labels` go out, and `rewards` come back. `query` is in
the actor's template, which a reward model may not share. So coati adds `conversations`, the same texts turn by turn.
`coati serve` prefers those, and other servers ignore them. Images are only there, as OpenAI's `image_url` parts.
"""

import base64
import json
import logging
import math
import re
import time
from collections.abc import Sequence
from contextlib import closing
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection, responses
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from transformers import PreTrainedTokenizerBase

from coati.config.templates import template_kwargs
from coati.data import Conversation, Turn
from coati.data.parts import read_message, with_data_urls
from coati.distributed.world import World
from coati.errors import UserError
from coati.rewards.base import Reward, RewardError, conversation_of
from coati.rewards.checks import gold_of
from coati.rewards.waiting import Waiter
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

PATH = "/get_reward"
MOST_FIXED_CHARACTERS = 10**6  # in a conversation's tools, roles and calls, which shortening its text leaves whole
LONGEST_REPLY = 2**26  # bytes
LONGEST_PAUSE = 30  # seconds, unless the server asks for more
LONGEST_ASKED_PAUSE = 600  # seconds, unless --reward_timeout is longer
_CURES = {
    400: "See the server's log",
    401: "Check the credentials in the URL",
    403: "Check the credentials in the URL",
    413: "Raise the server's limit (`coati serve --max_request_mb`), or collect fewer samples at a time",
}


class Malformed(ValueError):
    """A request or a reply breaks the protocol. The message quotes nothing of it, because it may hold a secret."""


class RemoteReward(Reward):
    """A reward server. Messages quote only its host, because the rest of its URL may be a secret that replies echo."""

    def __init__(
        self, url: str, tokenizer: PreTrainedTokenizerBase, world: World, timeout: float, retries: int
    ) -> None:
        self.url = parse_url(url)
        self.label = f"--reward_url {self.url.scheme}://{self.url.netloc.rpartition('@')[2]}"
        self.tokenizer, self.timeout, self.retries = tokenizer, timeout, retries
        self.waiter = Waiter(world, self.label)

    def __call__(self, trajectories: Sequence[Trajectory]) -> list[float | None]:
        return self.waiter.run(lambda: self._ask(trajectories) if trajectories else [])

    def _ask(self, trajectories: Sequence[Trajectory]) -> list[float | None]:
        reply = self._post_with_retries(write_request(trajectories, self.tokenizer))
        try:
            return read_reply(reply, len(trajectories))
        except Malformed as error:
            cure = 'The server must answer {"rewards": [...]}, with a number for each text in "query"'
            raise RewardError(f"{self.label} gave a bad reply: {error}. {cure}.") from None

    def _post_with_retries(self, body: bytes) -> bytes:
        tries = 0
        while True:
            tries, asked_pause = tries + 1, 0.0
            try:
                status, headers, reply = self._post(body)
            except TimeoutError:
                problem, cure = f"was silent for {self.timeout:g} s", "Check the server, or raise --reward_timeout"
            except (OSError, HTTPException) as error:
                cause = getattr(error, "strerror", None) or type(error).__name__
                problem, cure = f"cannot be reached ({cause})", "Check the address, and that the server is running"
            else:
                if 200 <= status < 300:
                    return reply
                problem, cure = f"answered {status} {responses.get(status, '')}".strip(), "See the server's log"
                if status < 500 and status not in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
                    cure = _CURES.get(status, f"Check the URL's path, which is usually {PATH}")
                    raise RewardError(f"{self.label} {problem}. {cure}.")
                asked_pause = _retry_after(headers)
            if tries > self.retries:
                raise RewardError(f"{self.label} {problem}, on try {tries} of {tries}. {cure}.")
            if asked_pause > max(LONGEST_ASKED_PAUSE, self.timeout):
                cure = "Go on with --resume after that, or raise --reward_timeout to wait so long"
                raise RewardError(f"{self.label} {problem}, and asks for a pause of {asked_pause:.0f} s. {cure}.")
            pause = max(asked_pause, min(2 ** (tries - 1), LONGEST_PAUSE))
            log.warning("%s %s. Trying again in %d s.", self.label, problem, pause)
            time.sleep(pause)

    def _post(self, body: bytes) -> tuple[int, Message, bytes]:
        """Send one request straight to the URL's host, through no proxy. A redirect is not followed."""
        url, headers = self.url, {"Content-Type": "application/json"}
        if url.username is not None:
            headers["Authorization"] = basic_authorization(url)
        target = (url.path or PATH) + (url.query and f"?{url.query}")
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        with closing(kind(str(url.hostname), url.port or kind.default_port, timeout=self.timeout)) as connection:
            connection.request("POST", target, body, headers)
            with connection.getresponse() as response:
                reply = response.read(LONGEST_REPLY)
                if response.length and len(reply) < LONGEST_REPLY:  # a read with a limit ends quietly when cut off
                    raise ConnectionResetError
                return response.status, response.headers, reply


def _retry_after(headers: Message) -> float:
    """Read how many seconds the server asks us to wait. A date is compared with the server's clock, and not ours."""
    asked = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    then, now = parsedate_tz(asked), parsedate_tz(headers.get("Date", ""))
    try:
        return mktime_tz(then) - (mktime_tz(now) if now else time.time()) if then else 0.0
    except (OverflowError, ValueError):  # no such date
        return 0.0


def basic_authorization(url: SplitResult) -> str:
    """The Authorization header for a URL's user and password."""
    credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return f"Basic {base64.b64encode(credentials).decode()}"


def parse_url(url: str, flag: str = "--reward_url") -> SplitResult:
    try:
        parts = urlsplit(str(url))
        # An @ after the host means that a / ? or # in the password has ended the host early.
        is_plain = re.fullmatch("[!-~]+", str(url)) and "@" not in parts.path + parts.query + parts.fragment
        if is_plain and parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0:
            return parts
    except ValueError:
        pass
    form = "http[s]://[USER:PASSWORD@]HOST[:PORT][/PATH]"
    raise UserError(f"{flag} must have the form {form}. Percent-encode any special characters.")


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
    return {"messages": list(map(with_data_urls, conversation.messages)), "style": conversation.style, **given}


def _conversation(item: Any) -> Conversation:
    try:
        turns, style = tuple(map(_turn, item["messages"])), item["style"]
    except (AttributeError, KeyError, TypeError):
        raise Malformed('a conversation needs "style", and "messages" with "role" and "content"') from None
    if not turns or not all(_is_text(text) for turn in turns for text in (turn.role, turn.reasoning)):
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


def _turn(message: Any) -> Turn:
    if not isinstance(content := message.get("content") or "", list) and not _is_text(content):
        raise Malformed("a conversation needs at least one message, and each must hold text")
    try:
        return read_message(message)
    except UserError:  # which may quote the message
        raise Malformed("a message's parts must be texts, or still images of a common kind in data: URLs") from None


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_text(value: Any) -> bool:
    """Whether a tokenizer can take the value. JSON allows half of a surrogate pair, which none takes."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
