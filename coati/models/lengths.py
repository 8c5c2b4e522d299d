"""Length limits: what the settings ask for, within a model's context."""

from coati.config import RLConfig
from coati.errors import UserError
from coati.models.source import Source

MULTI_TURN_TOKENS = 4096


def within_context(length: int, flag: str, source: Source) -> int:
    if source.context is not None and length > source.context:
        raise UserError(f"{flag} is {length} tokens, but {source.label} has a context of {source.context}. Lower it.")
    return length


def row_length(max_len: int | None, source: Source) -> int:
    """The most tokens in a row of supervised training."""
    return within_context(max_len or min(1024, source.context or 1024), "--max_len", source)


def sample_length(config: RLConfig, source: Source) -> int:
    """The most tokens in a prompt and all that follows it."""
    prompt, reply = reply_lengths(config, source)
    if not config.is_multi_turn:
        return prompt + reply
    length = max(MULTI_TURN_TOKENS, prompt + 2 * reply)
    return config.max_seq_len or min(length, source.context or length)


def reply_lengths(config: RLConfig, source: Source) -> tuple[int, int]:
    """The most tokens in a prompt and in a reply."""
    prompt, reply = config.max_input_len, config.max_new_tokens
    given = " plus ".join(flag for flag, value in (("--max_input_len", prompt), ("--max_new_tokens", reply)) if value)
    least = (prompt or 1) + (reply or 1)
    if config.max_seq_len is None:
        within_context(least, given + (", with room for the other," if not (prompt and reply) else ""), source)
        total = source.context or least + 1024
        reply = reply or min(128, total - (prompt or total // 2))
        return prompt or min(512, total - reply), reply
    total = within_context(config.max_seq_len, "--max_seq_len", source)
    if least > total:
        raise UserError(f"--max_seq_len {total} leaves no room for a prompt and a reply within {given}. Raise it.")
    reply = reply or total - (prompt or total // 2)
    return prompt or total - reply, reply
