"""Conversations <-> tokens, in one way for every stage."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, Literal

import tokenizers
import transformers
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from coati.batch import Row
from coati.config.data import DataOptions
from coati.config.options import Options
from coati.data.conversation import Conversation, Turn, common_start

log = logging.getLogger(__name__)

# The newline after "Assistant:" keeps a reply's first token from merging with the prompt's last.
_TEMPLATE = (
    "{%% for message in messages %%}"
    "{{ %(opening)s if loop.first else '\\n' }}{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{%% if message['role'] == 'assistant' %%}{{ %(closing)s }}{%% endif %%}"
    "{%% endfor %%}"
    "{%% if add_generation_prompt %%}{{ '\\nAssistant:\\n' }}{%% endif %%}"
)
_MARK = "\ue000coati\ue000"
_TURNS_AHEAD = 4

Use = Literal["prompt", "whole", "answers"]  # the method of `Codec` that will be called


class Codec:
    """With a chat template, the tokens are `apply_chat_template`'s. Without, they are the tokenizer's, then EOS."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_tokens: frozenset[int],
        causal: bool = True,
        options: Options | None = None,
    ) -> None:
        """`options` is the command's config."""
        self.version: int = getattr(options, "data_version", DataOptions.data_version)
        self.tokenizer = tokenizer
        self.stop_tokens = stop_tokens
        self._rendered: dict[tuple[Conversation, bool], str] | None = None
        self._tokenized: dict[str, list[int]] = {}
        bare, wrapped = self._tokens("a"), tokenizer("a")["input_ids"]
        start = next(i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare)
        self.opening: list[int] = wrapped[:start]  # BOS or CLS, if the tokenizer adds one
        self.closing: list[int] = wrapped[start + len(bare) :]  # SEP or EOS
        if (causal or not self.closing) and tokenizer.eos_token_id is not None:
            self.closing = [tokenizer.eos_token_id]

    def choose_template(self, mode: str, conversations: Iterable[Conversation]) -> None:
        """Set the tokenizer's template, which is saved with it and so reaches the later stages."""
        if mode == "none":
            self.tokenizer.chat_template = None
        elif not self.tokenizer.chat_template and any(item.style != "plain" for item in conversations):
            ends = {"opening": self.opening, "closing": self.closing}
            literals = {name: repr("".join(self.tokenizer.convert_ids_to_tokens(ids))) for name, ids in ends.items()}
            self.tokenizer.chat_template = _TEMPLATE % literals
            log.info("The tokenizer has no chat template, so it gets the built-in one.")

    def identity(self) -> str | None:
        """All that decides the tokens. A tokenizer that is written in Python cannot say that."""
        tokenizer = self.tokenizer
        if not isinstance(backend := getattr(tokenizer, "backend_tokenizer", None), tokenizers.Tokenizer):
            return None
        versions = transformers.__version__, tokenizers.__version__
        settings = tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens
        ends = self.opening, self.closing, sorted(self.stop_tokens)
        return repr((type(tokenizer), versions, settings, ends)) + backend.to_str()

    @contextmanager
    def read_ahead(self, conversations: Iterable[Conversation], use: Use) -> Iterator[None]:
        """Tokenize what the block will ask for in one call, which is faster and uses all cores. No result changes."""
        self._rendered, texts = {}, set()
        try:
            for conversation in conversations:
                with suppress(TemplateError):  # the block meets it again, at its own row
                    texts.add(text := self._render(conversation, open_reply=use == "prompt"))
                    spans = islice(self._spans(conversation, text), _TURNS_AHEAD * (use == "answers"))
                    texts.update(text[:cut] for _, *cuts in spans for cut in cuts)
            self._tokenized = dict(zip(texts, self._tokenize(list(texts)) if texts else (), strict=True))
            yield
        finally:
            self._rendered, self._tokenized = None, {}

    def prompt(self, conversation: Conversation) -> list[int]:
        return self._opened(conversation, self._render(conversation, open_reply=True))

    def whole(self, conversation: Conversation) -> list[int]:
        """What a reward model reads."""
        tokens = self._opened(conversation, self._render(conversation))
        if self._is_templated(conversation) or tokens[len(self.opening) :][-len(self.closing) :] == self.closing:
            return tokens
        return tokens + self.closing

    def answers(self, conversation: Conversation, since: int = 0, limit: int | None = None) -> Row:
        """The whole conversation. Each assistant turn from turn `since` on is trained, with the token that ends it.

        Marking stops after the first turn that passes `limit` tokens, because each turn costs a pass over the text.
        """
        text = self._render(conversation)
        tokens = self._opened(conversation, text)
        trained: set[int] = set()
        for index, start, end in self._spans(conversation, text, since):
            first = common_start(self._opened(conversation, text[:start]), tokens)
            last = len(self._opened(conversation, text[:end]))
            stop = self._stop_near(tokens, last)
            if stop is None and index == len(conversation.turns) - 1:
                stop, tokens = len(tokens), tokens + self.closing  # or the model would never learn to stop
            trained.update(range(max(1, first), min(len(tokens), last if stop is None else stop + 1)))
            if limit is not None and last > limit:
                break
        return Row(tokens, sorted(trained))

    def reply_text(self, prompt: list[int], reply: list[int]) -> str:
        reply = reply[:-1] if reply and reply[-1] in self.stop_tokens else reply
        if self.tokenizer.chat_template:
            return self._text(reply)
        # Some tokenizers drop a text's first space, which a continuation needs.
        before, both = self._text(prompt[-4:]), self._text(prompt[-4:] + reply)
        return both[len(before) :] if both.startswith(before) else self._text(reply)

    def reply_message(self, prompt: list[int], reply: list[int]) -> dict[str, Any]:
        return {"role": "assistant", "content": self.reply_text(prompt, reply)}

    def _is_templated(self, conversation: Conversation) -> bool:
        return bool(self.tokenizer.chat_template) and not conversation.is_bare_text

    def _render(self, conversation: Conversation, open_reply: bool = False) -> str:
        if self._rendered is None or len(conversation.turns) > 2 * _TURNS_AHEAD + 1:
            return self._render_afresh(conversation, open_reply)
        if (text := self._rendered.get((conversation, open_reply))) is None:
            text = self._rendered[conversation, open_reply] = self._render_afresh(conversation, open_reply)
        return text

    def _render_afresh(self, conversation: Conversation, open_reply: bool) -> str:
        if self._is_templated(conversation):
            messages = conversation.messages
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_reply)
        if conversation.style == "transcript":
            turns = (f"\n\n{'Human' if who == 'user' else 'Assistant'}: {said}" for who, said, _ in conversation.turns)
            return "".join(turns) + "\n\nAssistant:" * open_reply
        separator = "\n" if conversation.style == "dialogue" else ""
        return separator.join(turn.content for turn in conversation.turns) + separator * open_reply

    def _spans(self, conversation: Conversation, text: str, since: int = 0) -> Iterator[tuple[int, int, int]]:
        for index, turn in enumerate(conversation.turns):
            if index >= since and turn.is_trained:
                yield index, *self._span(conversation, index, text)

    def _span(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """Where a turn stands in `text`. A marker finds it even if the template trims or rewrites turns."""
        earlier, later = conversation.turns[:index], conversation.turns[index + 1 :]
        marked = self._render(conversation.with_turns(*earlier, Turn("assistant", _MARK), *later))
        before, _, after = marked.partition(_MARK)
        start = len(before)
        if earlier and text.startswith(prompt := self._render(conversation.with_turns(*earlier), open_reply=True)):
            start = len(prompt)  # generation starts here, so all that follows is the model's to write
        return start, len(text) - len(after)

    def _stop_near(self, tokens: list[int], end: int) -> int | None:
        """The index of the stop token that closes a turn whose text ends before `end`."""
        for index in range(max(end - 1, 1), len(tokens)):
            if tokens[index] in self.stop_tokens:
                return index
            if index >= end and self.tokenizer.decode(tokens[index : index + 1]).strip():
                break
        return None

    def _opened(self, conversation: Conversation, text: str) -> list[int]:
        tokens = self._tokens(text)
        if self._is_templated(conversation) or tokens[: len(self.opening)] == self.opening:
            return tokens
        return self.opening + tokens

    def _tokens(self, text: str) -> list[int]:
        return self._tokenized.get(text) or self._tokenize([text])[0]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def fit(
    conversation: Conversation, encode: Callable[[Conversation], list[int]], limit: int | None
) -> tuple[Conversation, list[int]]:
    """Shorten the text, never the template, until it fits. Only a template that is too long stays over `limit`."""
    cut, tokens = excess(conversation, encode, limit)
    return conversation.shortened(cut), tokens


def excess(
    conversation: Conversation, encode: Callable[[Conversation], list[int]], limit: int | None
) -> tuple[int, list[int]]:
    """How many characters `fit` takes away, and the tokens that are left."""
    tokens = encode(conversation)
    if limit is None or len(tokens) <= limit:
        return 0, tokens
    characters = range(conversation.characters)
    cut = bisect_left(characters, True, key=lambda n: len(encode(conversation.shortened(n))) <= limit)
    return cut, encode(conversation.shortened(cut))
