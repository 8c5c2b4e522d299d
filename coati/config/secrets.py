"""URLs, of which any part but the host may be a password or a token."""

import re

_URL = re.compile(r"(?s)(\w{1,20}://)(?:.*@)?([^/?#]*)([^?#]*).*")


def without_secrets(text: str, keep_path: bool = False) -> str:
    """Shorten a URL in `text`, such as a flag's value, to its scheme, host and port. The URL ends where `text` does."""
    return _URL.sub(lambda url: url[1] + url[2] + url[3] * keep_path, text)
