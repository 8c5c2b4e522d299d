"""Read a reply as the inverse of its chat template. Start at `reader.py`."""

from coati.data.replies.reader import Reading, ReplyReader, answer_in

__all__ = ["Reading", "ReplyReader", "answer_in"]
