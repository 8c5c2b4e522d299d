"""Shorten a conversation until its tokens fit."""

from bisect import bisect_left
from collections.abc import Callable

from coati.data.conversation import Conversation
from coati.data.tokenizing import LONG_TEXT

Encode = Callable[[Conversation], list[int]]


def fit(conversation: Conversation, encode: Encode, limit: int | None) -> tuple[Conversation, list[int]]:
    """Shorten the text, never the template, until it fits. Only a template that is too long stays over `limit`."""
    cut, tokens = excess(conversation, encode, limit)
    return conversation.shortened(cut), tokens


def excess(conversation: Conversation, encode: Encode, limit: int | None) -> tuple[int, list[int]]:
    """How many characters `fit` takes away, and the tokens that are left."""
    if limit is None:
        return 0, encode(conversation)
    least = _least_cut(conversation, encode, limit)
    if not least and len(tokens := encode(conversation)) <= limit:
        return 0, tokens

    def fits(cut: int) -> bool:
        return cut >= least and len(encode(conversation.shortened(cut))) <= limit

    cut = bisect_left(range(conversation.characters), True, key=fits)
    return cut, encode(conversation.shortened(cut))


def _least_cut(conversation: Conversation, encode: Encode, limit: int) -> int:
    """A cut that still leaves far too much. It is found from the short side, so a huge text is never encoded."""
    kept = LONG_TEXT
    while (cut := conversation.characters - kept) > 0:
        if len(encode(conversation.shortened(cut))) > 2 * limit:
            return cut
        kept *= 2
    return 0
