"""The prompts of a run with environments. A row needs no text, and a run no rows, where `reset` gives the task."""

from collections.abc import Sequence
from dataclasses import replace

from coati.config import RLConfig
from coati.config.lengths import Lengths
from coati.data import Codec, Conversation, EncodedPrompt, Mapped, Prompt, Record, Turn, as_prompt
from coati.data.columns import DIALOGUE, QUESTION
from coati.data.splits import PromptData, read_prompts
from coati.distributed.workers import Pending

_BLANK = Conversation((Turn("user", ""),), "dialogue")
_STAND_IN = Turn("user", "(the environment's first observation)")  # while rows are encoded, which drops empty ones


def environment_prompts(config: RLConfig, codec: Codec, lengths: Lengths, names: Sequence[str]) -> Pending[PromptData]:
    """Read the config's prompts, and give the function that encodes them. `names` are the environments'."""
    encode = read_prompts(config, codec, lengths, needs_prompts=False, recognise=_as_task)
    return lambda: _with_blank_prompts(encode(), names)


def _with_blank_prompts(data: PromptData, names: Sequence[str]) -> PromptData:
    """Take the stand-ins out again. If there are no rows, each environment gets one blank prompt."""
    if not data.prompts:
        rows = [{"environment": name} for name in names] if len(names) > 1 else [{}]
        data = replace(data, prompts=[EncodedPrompt(Prompt(_BLANK, _BLANK.messages, row), _BLANK, []) for row in rows])
    if data.stream:
        data.stream.changes.append(_restore)
    return replace(data, prompts=_restored(data.prompts), held_out=_restored(data.held_out))


def _as_task(record: Record) -> Prompt:
    has_prompt = record.first(*QUESTION, *DIALOGUE, "text")
    prompt = as_prompt(record) if has_prompt else Prompt(_BLANK, _BLANK.messages, record.columns)
    if all(turn.is_empty for turn in prompt.conversation.turns):
        return replace(prompt, conversation=prompt.conversation.with_turns(_STAND_IN))
    return prompt


def _restored(prompts: Sequence[EncodedPrompt]) -> Sequence[EncodedPrompt]:
    return prompts.map(_restore) if isinstance(prompts, Mapped) else list(map(_restore, prompts))


def _restore(item: EncodedPrompt) -> EncodedPrompt:
    if item.prompt.conversation.turns != (_STAND_IN,):
        return item
    blank = item.prompt.conversation.with_turns(*_BLANK.turns)
    return EncodedPrompt(replace(item.prompt, conversation=blank), blank, [])
