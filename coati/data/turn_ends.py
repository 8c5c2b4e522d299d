"""Which tokens end an assistant's turn under a chat template."""

from collections.abc import Iterable

from coati.data.template import ANSWER, CALL, MARK, QUESTION, RESULT, ChatTemplate


class TurnEnds:
    def __init__(self, template: ChatTemplate, stop_tokens: frozenset[int]) -> None:
        self.tokenizer = template.tokenizer
        self.added = self.tokenizer.added_tokens_decoder
        later = template.example(QUESTION, ANSWER, QUESTION).partition(ANSWER.content)[2].partition(QUESTION.content)[0]
        thinking = template.example(QUESTION, ANSWER._replace(reasoning=MARK))
        inside = self._control_tokens(thinking.partition(MARK)[2].partition(ANSWER.content)[0])
        own = [token for token in self._control_tokens(template.closing) if token not in inside]
        known = stop_tokens.intersection(self._control_tokens(later))
        own.sort(key=lambda token: (token not in known, not self.added[token].special))

        called = template.example(QUESTION, CALL)
        self.trailer = template.closing.partition(self.added[own[0]].content)[2] if own else ""
        if own:
            self.after_answer, self.after_call = own[:1], self._last(called.removesuffix(self.trailer))
        else:  # as in GLM, a turn may end where the next one opens
            answered = template.example(QUESTION, CALL, RESULT)
            self.after_answer = self._first(later.removeprefix(template.closing))
            self.after_call = self._first(answered[len(called) :]) if called and answered.startswith(called) else []
        self.tokens = stop_tokens.union(self.after_answer, self.after_call)
        self.texts = tuple(filter(None, self.tokenizer.convert_ids_to_tokens(sorted(self.tokens))))

    def closed(self, text: str, has_calls: bool, eos: list[int]) -> tuple[str, list[int]]:
        """A turn's text up to its end token, and the token to add if it has none."""
        if (cut := text.removesuffix(self.trailer).rstrip()).endswith(self.texts):
            return cut, []
        return text, (has_calls and self.after_call) or self.after_answer or eos

    def _first(self, text: str) -> list[int]:
        return [token for token in self._control_tokens(text)[:1] if text.startswith(self.added[token].content)]

    def _last(self, text: str) -> list[int]:
        last = self._control_tokens(text)[-1:]
        return [token for token in last if text.rstrip().endswith(self.added[token].content)]

    def _control_tokens(self, text: str) -> list[int]:
        tokens: Iterable[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        written = {token: added.content for token, added in self.added.items() if added.content.strip()}
        return [token for token in tokens if token in written and written[token] in text]
