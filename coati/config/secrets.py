"""URLs, of which any part but the host may be a password or a token."""

import os
import re

from coati.errors import UserError

FROM_ENVIRONMENT = "env:"  # and then a variable's name

_URL = re.compile(r"(?s)(\w{1,20}://)(?:.*@)?([^/?#]*)([^?#]*).*")


def without_secrets(text: str, keep_path: bool = False) -> str:
    """Shorten a URL in `text`, such as a flag's value, to its scheme, host and port. The URL ends where `text` does."""
    return _URL.sub(lambda url: url[1] + url[2] + url[3] * keep_path, text)


def may_hold_secret(url: str) -> bool:
    """Whether a reward server's URL is more than its host and the usual path."""
    return url.removeprefix(without_secrets(url)) not in ("", "/", "/get_reward")


def from_environment(text: str, flag: str) -> str:
    """A flag's value, where `env:NAME` stands for that variable. Unlike a command line, others cannot read it."""
    if not text.startswith(FROM_ENVIRONMENT):
        return text
    name = text.removeprefix(FROM_ENVIRONMENT)
    if not os.environ.get(name):
        raise UserError(f"{flag} is to come from the environment variable {without_secrets(name)}. Set that.")
    return os.environ[name]
