"""Prompts from a generator or an `IterableDataset`, which are read only as a run needs them."""

import hashlib
import logging
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from jinja2 import TemplateError

from coati.config import RLConfig
from coati.config.lengths import Limit
from coati.data.codec import Codec
from coati.data.conversation import Prompt, drop_reason
from coati.data.encode import EncodedPrompt, with_images_hint
from coati.data.packing import RowPacker
from coati.data.readers import NAMED_BAD_ROWS, Reading
from coati.data.record import Record
from coati.data.sources import DataSource
from coati.data.tokenizing import excess, uncut
from coati.errors import UserError, brief, written

log = logging.getLogger(__name__)

FIRST_PROMPTS = 8  # are read before the run starts, to choose the chat template and to learn the columns
MOST_UNUSABLE_IN_A_ROW = 10_000  # rows; an endless stream might otherwise be searched for ever


class PromptStream:
    """The prompts that a stream has given so far. They are kept in a temporary file, for further passes."""

    def __init__(
        self,
        source: DataSource,
        recognise: Callable[[Record], Prompt | list[Prompt]],
        config: RLConfig,
        codec: Codec,
        limit: Limit,
    ) -> None:
        self.label, self.config, self.codec, self.limit = source.label, config, codec, limit
        self.changes: list[Callable[[EncodedPrompt], EncodedPrompt]] = []  # each may also refuse a prompt
        self.columns: set[str] | None = None  # those that reward functions get, once the run has started
        self.has_ended = False
        self._rows = self._last_usable_row = self._dropped = 0
        self._failure: BaseException | None = None
        self._hash, self._packer, self._ends = hashlib.sha256(), RowPacker(), array("q", [0])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

        split = source.split(config.split)
        self._reading = Reading(source, recognise, config)
        rows = islice(self._reading.recognised(split, self._counted), config.max_datasets_size)
        prompts = ((self._rows, prompt) for _, found in rows for prompt in found)
        first = list(islice(prompts, FIRST_PROMPTS))
        self._reading.report(is_main=True)
        self.conversations = [prompt.conversation for _, prompt in first]  # they may decide the chat template
        self._unread = chain(first, prompts)

    @property
    def count(self) -> int:
        """How many usable prompts have been read."""
        return len(self._ends) - 1

    def start(self, held_out: Iterable[EncodedPrompt]) -> list[EncodedPrompt]:
        """Encode the first prompts, once the chat template is chosen."""
        self.read_to(FIRST_PROMPTS)
        if not self.count:
            raise UserError(f"{self.label} has no usable rows. Fix them, or change the limit if a warning names one.")
        first = list(map(self.prompt, range(self.count)))
        self.columns = {name for item in chain(first, held_out) for name in item.prompt.columns}
        return first

    def prompt(self, index: int) -> EncodedPrompt:
        self._file.seek(self._ends[index])
        return self._encoded(self._packer.unpack(self._file.read(self._ends[index + 1] - self._ends[index])))

    def read_to(self, count: int) -> None:
        """Read until there are `count` prompts, or the stream ends."""
        if self._failure:  # a generator that has raised would now seem to have ended
            raise self._failure
        try:
            while self.count < count and not self.has_ended:
                if numbered := next(self._unread, None):
                    self._add(*numbered)
                else:
                    self.has_ended = True
                    left_out = self._dropped + self._reading.bad
                    log.info("%s has ended after %d prompts; %d were left out.", self.label, self.count, left_out)
        except Exception as error:
            self._failure = error
            raise

    def state(self) -> dict[str, Any]:
        """How far the stream has been read, with a hash of its tokens."""
        return {"read": self.count, "has_ended": self.has_ended, "hash": self._hash.hexdigest()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Read a new stream as far as a checkpoint's had been read, and refuse it if it gives other prompts."""
        if "read" not in state:
            raise UserError(f"{self.label} is a stream, but the checkpoint's was not. Pass list(rows) to resume.")
        self.read_to(state["read"] + state["has_ended"])
        if any(state[key] != value for key, value in self.state().items()):
            problem = f"{self.label} has changed: it does not give the {state['read']} prompts that the run had read"
            raise UserError(f"{problem}. To resume, pass the same stream from its start.")

    def _counted(self, rows: Iterable[Any]) -> Iterator[Any]:
        for row in rows:
            self._rows += 1
            if self._rows - self._last_usable_row > MOST_UNUSABLE_IN_A_ROW:
                raise UserError(f"{self.label} has {MOST_UNUSABLE_IN_A_ROW} unusable rows in a row. Fix the stream.")
            yield row

    def _add(self, row: int, prompt: Prompt) -> None:
        where = f"{self.label}, row {row}"
        try:
            self._require_template(prompt)
            encoded = self._encoded(prompt)
        except _Unusable as reason:
            self._dropped += 1
            if self._dropped <= NAMED_BAD_ROWS or self._dropped.bit_count() == 1:
                log.warning("Leaving out %s: %s (%d so far).", where, reason, self._dropped)
            return
        except UserError as error:
            raise UserError(f"{where}: {written(error).removeprefix(f'{where}: ')}") from None
        if self.columns is not None and (new := sorted(prompt.columns.keys() - self.columns)):
            cure = "Put every column in the first row, if only as None"
            log.warning("%s: reward functions do not get the new column %r. %s.", where, new[0], cure)
            self.columns.add(new[0])
        self._last_usable_row = row
        self._hash.update(repr(encoded.tokens).encode())
        self._file.seek(self._ends[-1])
        self._ends.append(self._ends[-1] + self._file.write(self._packer.pack(prompt)))

    def _require_template(self, prompt: Prompt) -> None:
        template, conversation = self.codec.template, prompt.conversation
        if self.config.template == "none":
            return
        if (template.tool_form.preamble and conversation.uses_tools) if template else conversation.style != "plain":
            problem = f"it needs a chat template or tools, which the first {FIRST_PROMPTS} rows did not ask for"
            raise UserError(f"{problem}. Begin the stream with such a row.")

    def _encoded(self, prompt: Prompt) -> EncodedPrompt:
        conversation, (max_len, cuts) = prompt.conversation, self.limit
        if reason := drop_reason(prompt):
            raise _Unusable(reason)
        try:
            render = self.codec.prompt
            lost, tokens = excess(conversation, render, max_len) if cuts else (0, uncut(conversation, render, max_len))
        except TemplateError as error:
            raise _Unusable(f"the chat template refuses it: {brief(error)}") from None
        seen = conversation.shortened(lost)
        if tokens is None or len(tokens) > max_len or not seen.characters:
            raise _Unusable(f"it does not fit in {max_len} tokens; see --max_input_len" + with_images_hint(seen))
        encoded = EncodedPrompt(prompt, self.codec.seen(seen), tokens)
        for change in self.changes:
            encoded = change(encoded)
        return encoded


class _Unusable(Exception):
    pass
