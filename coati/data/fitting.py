"""Find out whether a conversation's tokens fit a limit, or shorten it until they do."""

from bisect import bisect_left
from collections.abc import Callable

from coati.data.conversation import Conversation
from coati.data.tokenizing import LONG_TEXT

Encode = Callable[[Conversation], list[int]]


def uncut(conversation: Conversation, encode: Encode, limit: int) -> list[int] | None:
    """All of its tokens, or None if there are more than `limit`."""
    if _least_cut(conversation, encode, limit):
        return None
    tokens = encode(conversation)
    return tokens if len(tokens) <= limit else None


def cut_off_sooner(conversation: Conversation, encode: Encode, limit: int) -> list[int] | None:
    """The tokens of a conversation whose unfinished last turn ends where `limit` is reached, if any of it fits."""
    *earlier, last = conversation.turns

    def tokens(characters: int) -> list[int] | None:
        return uncut(conversation.with_turns(*earlier, last.part(0, characters)), encode, limit)

    kept = bisect_left(range(1, last.characters + 1), True, key=lambda characters: tokens(characters) is None)
    return tokens(kept) if kept else None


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
