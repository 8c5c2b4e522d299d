"""Conversations <-> tokens, in one way for every stage. What is trained is what generation would see."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, Literal

import tokenizers
import transformers
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from coati.batch import Row
from coati.config.options import Options
from coati.config.templates import template_kwargs
from coati.data.control_tokens import BREAK, Quoting, control_tokens
from coati.data.conversation import IMAGE, Conversation
from coati.data.placeholders import Placeholders
from coati.data.replies import ReplyReader
from coati.data.replies.decoding import ReplyDecoder
from coati.data.targets import Target, TurnEnds, plain_target, plain_text, templated_target
from coati.data.template import ChatTemplate, built_in_template
from coati.data.thoughts import THINK
from coati.data.tokenizing import LONG_TEXT, Tokenizing
from coati.data.tool_rows import schemas_by_name
from coati.errors import UserError
from coati.images.processor import Processor
from coati.migration import SinglePassEncoding, rules_of

log = logging.getLogger(__name__)

_SAVED_KWARGS = "chat_template_kwargs"  # the key in tokenizer_config.json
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
        embeddings: int | None = None,
        processor: Callable[[], Processor] | None = None,
        placeholders: frozenset[int] = frozenset(),
    ) -> None:
        """`options` is the command's config, and `embeddings` the number of tokens that the model can read.

        A multimodal model has `placeholders` for images, and a function that loads its `processor`.
        """
        self.placeholders = Placeholders(tokenizer, placeholders, processor)
        self._embeddings = embeddings if embeddings and embeddings < len(tokenizer) else None
        self.tokenizer, self._stop_tokens, self._tokens = tokenizer, stop_tokens, Tokenizing(tokenizer)
        self.rules = rules_of(options)
        self.keep_special_tokens: bool = getattr(options, "keep_special_tokens", False)
        self._given_kwargs = template_kwargs(getattr(options, "chat_template_kwargs", None) or {})
        self.kwargs = {**_saved_kwargs(tokenizer), **self._given_kwargs}
        self.date: str | None = getattr(options, "template_date", None)
        self.notes: set[str] = set()  # what `answers` has done beyond the template, for its caller to log

        bare, wrapped = self._tokens("a"), tokenizer("a")["input_ids"]
        start = next(i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare)
        self.opening: list[int] = wrapped[:start]  # BOS or CLS, if the tokenizer adds one
        self.closing: list[int] = wrapped[start + len(bare) :]  # SEP or EOS
        if (causal or not self.closing) and tokenizer.eos_token_id is not None:
            self.closing = [tokenizer.eos_token_id]

        self._single_pass: SinglePassEncoding | None = None
        if not self.rules.encodes_by_turn:
            self._single_pass = SinglePassEncoding(tokenizer, stop_tokens, self.closing, plain_text)
        if self._given_kwargs and not self.rules.reads_template_inputs:
            raise UserError("--chat_template_kwargs cannot change a run with this --data_version. Leave it out.")
        self._template: ChatTemplate | None = None
        self._ends: TurnEnds | None = None
        self._quotings: dict[ChatTemplate | None, Quoting] = {}
        self._readers: dict[ChatTemplate | None, ReplyReader] = {}
        self._rendered: dict[tuple[int, int | str], Any] = {}

    @property
    def template(self) -> ChatTemplate | None:
        """It follows the tokenizer, which may get another template at any time."""
        if not self.tokenizer.chat_template:
            return None
        if self._template is None or self._template.source != self.tokenizer.chat_template:
            self._template, self._ends = ChatTemplate(self.tokenizer, self.kwargs, self.date), None
        return self._template

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The model's own, and those with which the template ends a turn."""
        template = self.template
        return self._turn_ends(template).tokens if template and not self._single_pass else self._stop_tokens

    @property
    def reader(self) -> ReplyReader:
        """The inverse of the template: it reads a reply's tokens as an answer, its reasoning and its tool calls."""
        if (template := self.template) not in self._readers:
            options = self.keep_special_tokens, not self.rules.encodes_by_turn
            self._readers = {template: ReplyReader(ReplyDecoder(self.tokenizer, template, self.stop_tokens, *options))}
        return self._readers[template]

    @property
    def quoting(self) -> Quoting:
        """What keeps this tokenizer's control tokens out of a text."""
        if (template := self.template) not in self._quotings:
            tokens = {*control_tokens(self.tokenizer, self.stop_tokens), *self.placeholders.spellings}
            self._quotings = {template: Quoting(tokens)}
        return self._quotings[template]

    def prepared(self, conversation: Conversation) -> Conversation:
        """A conversation as the template gets it: only the template and the assistant can write a control token.

        Nobody can write an image's placeholder.
        """
        if not self.rules.quotes_control_tokens:
            return conversation
        is_raw_text = self.is_raw_text(conversation)
        if is_raw_text and conversation.images:
            conversation = self.placeholders.at_markers(conversation)
            if self.template and conversation.turns[0].content.startswith(IMAGE):
                raise TemplateError("it has been applied to the prompt already, which has no marker for each image")
        if self.placeholders.spellings:
            conversation = conversation.with_turns(*map(self.placeholders.quoted, conversation.turns))
        if is_raw_text:
            return conversation
        if self._template_for(conversation) and self.reader.has_channels:  # `<think>` means nothing in an answer there
            conversation = conversation.with_turns(*map(THINK.moved_to_field, conversation.turns))
        return self.quoting.of_others(conversation)

    def is_raw_text(self, conversation: Conversation) -> bool:
        """Whether the prompt is a text for the model to continue as it stands, and so no message."""
        template = self._template_for(conversation)
        if template is None or not template.is_applied(conversation):
            return template is None and conversation.style == "plain"
        # A row with tools always has the style of a dialogue. Its prompt shows them if it has been templated.
        names = schemas_by_name(conversation.tools)
        shows_tools = bool(names) and all(name in conversation.turns[0].content for name in names)
        return conversation.style == "plain" or shows_tools

    def choose_template(self, mode: str, conversations: Iterable[Conversation]) -> None:
        """Set the tokenizer's template and its variables, which are saved with it and so reach the later stages."""
        remaining, needs_tools = iter(conversations), False
        if mode == "none":
            self.tokenizer.chat_template = None
        elif not self.template and (first := next((item for item in remaining if item.style != "plain"), None)):
            ends = ("".join(self.tokenizer.convert_ids_to_tokens(ids)) for ids in (self.opening, self.closing))
            self.tokenizer.chat_template, needs_tools = built_in_template(*ends), first.uses_tools
            log.info("The tokenizer has no chat template, so it gets the built-in one.")
        if self._single_pass:
            return
        template = self.template
        if template and template.tool_form.preamble and (needs_tools or any(item.uses_tools for item in remaining)):
            self.enable_tools()
        for name in self._given_kwargs:
            if not (template and template.reads(name)):
                log.warning("--chat_template_kwargs sets %r, which no chat template here reads.", name)
        if self.kwargs:
            self.tokenizer.init_kwargs[_SAVED_KWARGS] = self.kwargs

    def enable_tools(self) -> None:
        """Give a template that lacks tools the common form. Rows without tools keep their tokens."""
        if (template := self.template) and (preamble := template.tool_form.preamble):
            if isinstance(template.source, str):
                self.tokenizer.chat_template = preamble + template.source
            else:
                self.tokenizer.chat_template = {name: preamble + text for name, text in template.source.items()}
            log.info("The chat template has no form for tools, or only part of one, so it gets the common form.")

    def identity(self, with_images: bool = False) -> str | None:
        """All that decides the tokens. A tokenizer that is written in Python cannot say that."""
        tokenizer = self.tokenizer
        if not isinstance(backend := getattr(tokenizer, "backend_tokenizer", None), tokenizers.Tokenizer):
            return None
        versions = vars(self.rules), self.date, transformers.__version__, tokenizers.__version__
        settings = tokenizer.chat_template, self.kwargs, tokenizer.special_tokens_map, tokenizer.split_special_tokens
        ends = self.opening, self.closing, sorted(self.stop_tokens), self._embeddings
        processor = self.placeholders.processor.identity if with_images and self.placeholders.reads_images else None
        images = self.placeholders.spellings, processor
        return repr((type(tokenizer), versions, settings, ends, images)) + backend.to_str()

    @contextmanager
    def read_ahead(self, conversations: Sequence[Conversation], use: Use) -> Iterator[None]:
        """Tokenize what the block will ask for in one call. No result changes."""
        texts: list[str] = []
        try:
            for item in conversations:
                if self._single_pass or item.characters > LONG_TEXT or item.images:
                    continue
                with suppress(TemplateError):  # the block meets it again, at its own row
                    if use != "answers":
                        texts.append(text := self._text_of(item, use))
                        self._rendered[id(item), use] = text
                    for index in islice(_trained(item), _TURNS_AHEAD * (use == "answers")):
                        target, _ = self._rendered[id(item), index] = self._target(item, index)
                        texts += [target.context, target.context + target.text]
            self._tokens.read_ahead(texts)
            yield
        finally:
            self._rendered = {}
            self._tokens.read_ahead(())

    def prompt(self, conversation: Conversation) -> list[int]:
        """What generation is given. A last assistant turn is a prefill, and is left open."""
        return self._opened(conversation, self._text_of(conversation, "prompt"))

    def seen(self, conversation: Conversation) -> Conversation:
        """A prompt without the space that the template trims off its prefill, and that the reply will write."""
        if not conversation.is_prefilled or self._text_of(conversation, "prompt")[-1:].isspace():
            return conversation
        *earlier, last = conversation.turns
        return conversation.with_turns(*earlier, last._replace(content=last.content.rstrip()))

    def whole(self, conversation: Conversation) -> list[int]:
        """What a reward model reads."""
        tokens = self._opened(conversation, self._text_of(conversation, "whole"))
        if self._template_for(conversation) or tokens[len(self.opening) :][-len(self.closing) :] == self.closing:
            return tokens
        return tokens + self.closing

    def answers(self, conversation: Conversation, since: int = 0, limit: int | None = None) -> tuple[Row, ...]:
        """Rows that train each assistant turn from turn `since` on, with its end token, after its own prompt.

        Turns share a row as long as each prompt starts with the row so far. Where the template rewrites history, it
        does not. Tokens past `limit` only show that there are more: they may be wrong, and later turns are left out.
        """
        if self._single_pass:
            return (Row(*self._single_pass.answers(conversation, partial(self._opened, conversation), since, limit)),)
        rows: list[Row] = []
        for index in _trained(conversation, since):
            try:
                context, reply = self._turn_tokens(conversation, index, limit)
            except TemplateError:
                roles = [turn.role for turn in conversation.turns]
                if "user" in roles[:index] or "user" not in roles:
                    raise
                self.notes.add("start with an answer for which the template has no prompt, so it is only read")
                continue
            tokens = context + reply
            earlier = rows.pop().trained if rows and context[: len(rows[-1].tokens)] == rows[-1].tokens else ()
            rows.append(Row(tokens, [*earlier, *range(max(1, len(context)), len(tokens))]))
            if limit is not None and len(context) >= limit:
                break
        return tuple(rows)

    def _template_for(self, conversation: Conversation) -> ChatTemplate | None:
        return None if conversation.is_bare_text else self.template

    def _turn_ends(self, template: ChatTemplate) -> TurnEnds:
        self._ends = self._ends or TurnEnds(template, self._stop_tokens)
        return self._ends

    def _text_of(self, conversation: Conversation, use: Use) -> str:
        if known := self._rendered.get((id(conversation), use)):
            return known
        if self._single_pass:
            return self._single_pass.render(conversation, open_reply=use == "prompt")
        conversation = self.prepared(conversation)
        if template := self._template_for(conversation):
            return template.prompt(conversation) if use == "prompt" else template.whole(conversation)
        return plain_text(conversation, open_reply=use == "prompt" and not conversation.is_prefilled)

    def _target(self, conversation: Conversation, index: int) -> tuple[Target, list[int]]:
        """Also the end token, if the text lacks one. Without it the model would never learn to stop."""
        if known := self._rendered.get((id(conversation), index)):
            return known
        conversation = self.prepared(conversation)
        before, turn = conversation.with_turns(*conversation.turns[:index]), conversation.turns[index]
        if template := self._template_for(conversation):
            target = templated_target(template, before, turn)
            text, end = self._turn_ends(template).closed(target.text, bool(turn.tool_calls), self.closing)
            return target._replace(text=text), end
        return plain_target(before, turn), self.closing if index == len(conversation.turns) - 1 else []

    def _turn_tokens(self, conversation: Conversation, index: int, limit: int | None) -> tuple[list[int], list[int]]:
        target, end = self._target(conversation, index)
        if target.note:
            self.notes.add(target.note)
        conversation = (
            conversation.with_turns(*conversation.turns[: index + 1]) if conversation.images else conversation
        )
        context = self._opened(conversation, target.context, limit)
        if limit is not None and len(context) >= limit:
            return context, context[-1:]
        both = self._opened(conversation, target.context + target.text, limit)
        # A token may span the two, but generation has the prompt's tokens already.
        is_apart = both[: len(context)] == context
        reply = both[len(context) :] if is_apart else self._tokens.continuation(target.text, limit)
        return context, reply if reply and reply[-1] in self.stop_tokens else reply + end

    def _opened(self, conversation: Conversation, text: str, limit: int | None = None) -> list[int]:
        tokens = self.placeholders.tokens(text, conversation.images, partial(self._tokens, limit=limit))
        if BREAK in text:
            self.notes.add("spell a control token outside the assistant's turns, where it stays text")
        if self._embeddings and (highest := max(tokens, default=0)) >= self._embeddings:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise UserError(f"The model has no embedding for {token}, which stands in {text!r:.200}. Remove it.")
        if self._template_for(conversation) or tokens[: len(self.opening)] == self.opening:
            return tokens
        return self.opening + tokens


def _trained(conversation: Conversation, since: int = 0) -> Iterator[int]:
    return (index for index, turn in enumerate(conversation.turns) if index >= since and turn.is_trained)


def _saved_kwargs(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    try:
        return template_kwargs(tokenizer.init_kwargs.get(_SAVED_KWARGS) or {})
    except ValueError as error:
        raise UserError(f"{_SAVED_KWARGS} in the model's tokenizer_config.json {error}. Fix or remove it.") from None
