"""A reward that an HTTP server computes."""

import base64
import logging
import re
import time
from collections.abc import Sequence
from contextlib import closing
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection, responses
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from transformers import PreTrainedTokenizerBase

from coati.distributed.world import World
from coati.errors import UserError
from coati.rewards import protocol
from coati.rewards.base import Reward, RewardError
from coati.rewards.waiting import Waiter
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

LONGEST_REPLY = 2**26  # bytes
LONGEST_PAUSE = 30  # seconds, unless the server asks for more
LONGEST_ASKED_PAUSE = 600  # seconds, unless --reward_timeout is longer
_CURES = {
    400: "See the server's log",
    401: "Check the credentials in the URL",
    403: "Check the credentials in the URL",
    413: "Raise the server's limit (`coati serve --max_request_mb`), or collect fewer samples at a time",
}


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
        reply = self._post_with_retries(protocol.write_request(trajectories, self.tokenizer))
        try:
            return protocol.read_reply(reply, len(trajectories))
        except protocol.Malformed as error:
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
                    cure = _CURES.get(status, f"Check the URL's path, which is usually {protocol.PATH}")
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
            credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
            headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        target = (url.path or protocol.PATH) + (url.query and f"?{url.query}")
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


def parse_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(str(url))
        # An @ after the host means that a / ? or # in the password has ended the host early.
        is_plain = re.fullmatch("[!-~]+", str(url)) and "@" not in parts.path + parts.query + parts.fragment
        if is_plain and parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0:
            return parts
    except ValueError:
        pass
    form = "http[s]://[USER:PASSWORD@]HOST[:PORT][/PATH]"
    raise UserError(f"--reward_url must have the form {form}. Percent-encode any special characters.")
