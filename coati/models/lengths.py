"""Length limits. Unless the settings give one, a text may fill the model's context, and nothing is cut."""

from collections.abc import Mapping, Sequence

from coati.config import RLConfig
from coati.config.data import BUILT_IN, DataOptions
from coati.config.lengths import Lengths, Limit
from coati.embedded.tokenizer import is_built_in
from coati.errors import UserError
from coati.migration import rules_of
from coati.models.source import Source

TURN_TOKENS = 4096  # the default of --max_new_tokens
ASSUMED_CONTEXT = 32_768  # for a model that states none, such as BLOOM

# The built-in task has these defaults, and cuts what is longer.
SHORT_ROW, SHORT_PROMPT, SHORT_REPLY, SHORT_TRAJECTORY = 1024, 512, 128, 4096


def context_of(*sources: Source) -> int:
    """The most tokens that all of these models can read."""
    return min((source.context for source in sources if source.context), default=ASSUMED_CONTEXT)


def within_context(length: int, flag: str, *sources: Source) -> int:
    for source in sources:
        if source.context is not None and length > source.context:
            problem = f"{flag} is {length} tokens, but {source.label} has a context of {source.context}"
            raise UserError(f"{problem}. Lower it.")
    return length


def row_limit(config: DataOptions, source: Source, short: int = SHORT_ROW) -> Limit:
    """The limit of a row, for a config that has `max_len`."""
    if given := getattr(config, "max_len", None):
        return Limit(within_context(given, "--max_len", source), cuts=True)
    if _has_short_defaults(config, source):
        return Limit(min(short, context_of(source)), cuts=True)
    return Limit(context_of(source), cuts=False)


def sample_lengths(config: RLConfig, sources: Mapping[str, Source]) -> Lengths:
    """The limits of prompts and replies. `sources` are the run's models by their roles, with the policy first.

    The policy, a critic and a teacher read the sampled tokens, which must fit them all. Reward models read text, in
    tokens of their own, so their contexts only lower the default.
    """
    readers = [source for role, source in sources.items() if not role.startswith("reward")]
    if _has_short_defaults(config, readers[0]):
        return _short_lengths(config, readers[0])
    prompt, reply, total = config.max_input_len, config.max_new_tokens, config.max_seq_len
    judged = context_of(*(readers if config.rm_max_len else sources.values()))
    room = total or (judged if judged > (prompt or 0) else max(context_of(*readers), (prompt or 0) + 1))
    usual_reply = room - 1 if total else min(TURN_TOKENS, room - 1)
    if reply == usual_reply and not (total and prompt):  # a trainer's own config must give the same limits again
        reply = None
    check_room(prompt, reply, total, readers)
    if total and (prompt or reply):  # the one that is left out is what remains
        prompt, reply = prompt or total - (reply or 0), reply or total - (prompt or 0)
    elif reply:
        room = max(context_of(*readers), (prompt or 1) + reply)
    return Lengths(Limit(prompt or room - 1, bool(prompt)), reply or usual_reply, room, Limit(room, bool(total)))


def check_room(prompt: int | None, reply: int | None, total: int | None, readers: Sequence[Source]) -> None:
    """Refuse limits that contradict each other, or that one of the models which read the tokens has no room for."""
    given = " plus ".join(flag for flag, value in (("--max_input_len", prompt), ("--max_new_tokens", reply)) if value)
    least = (prompt or 1) + (reply or 1)
    if total is None:
        within_context(least, given + (", with room for the other," if not (prompt and reply) else ""), *readers)
    elif least > within_context(total, "--max_seq_len", *readers):
        raise UserError(f"--max_seq_len {total} leaves no room for a prompt and a reply within {given}. Raise it.")


def is_built_in_task(config: DataOptions, source: Source) -> bool:
    """Whether one of coati's tiny models is trained on the built-in rows."""
    return is_built_in(source.tokenizer) and _has_built_in_rows(config, source)


def _has_built_in_rows(config: DataOptions, source: Source) -> bool:
    rows = getattr(config, "dataset", getattr(config, "prompt_dataset", ()))
    if rows is None:
        return is_built_in(source.tokenizer) and not getattr(config, "is_self_contained", False)
    return isinstance(rows, str) and rows == BUILT_IN


def _has_short_defaults(config: DataOptions, source: Source) -> bool:
    return _has_built_in_rows(config, source) or not rules_of(config).fills_context


def _short_lengths(config: RLConfig, source: Source) -> Lengths:
    prompt, reply, total = config.max_input_len, config.max_new_tokens, config.max_seq_len
    check_room(prompt, reply, total, [source])
    if total:
        reply = reply or total - (prompt or total // 2)
        prompt = prompt or total - reply
    else:
        context = source.context or (prompt or 1) + (reply or 1) + 1024
        reply = reply or min(SHORT_REPLY, context - (prompt or context // 2))
        prompt = prompt or min(SHORT_PROMPT, context - reply)
    trajectory = max(SHORT_TRAJECTORY, prompt + 2 * reply) if config.is_multi_turn else prompt + reply
    trajectory = total or min(trajectory, source.context or trajectory)
    return Lengths(Limit(prompt, cuts=True), reply, trajectory, Limit(total or prompt + reply, cuts=True))
