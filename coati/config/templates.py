"""How messages become tokens, and replies text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from coati.config.options import Options, option
from coati.errors import UserError, brief

# `apply_chat_template` takes these itself, so they would never reach the template.
_RESERVED = {
    *("conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt", "self"),
    *("continue_final_message", "tokenize", "tokenizer_kwargs", "sanitize_control_tokens", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def template_kwargs(value: Any) -> dict[str, Any]:
    """A template's variables, from a dict or its JSON. A ValueError says what is wrong with them."""
    try:
        kwargs = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({brief(error)})") from None
    if not isinstance(kwargs, dict):
        raise ValueError("is not a JSON object")
    if reserved := _RESERVED & kwargs.keys():
        raise ValueError(f"sets {min(reserved)!r}, which is not a template's own variable")
    return kwargs


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(Options):
    template: str = option("auto", "none forces plain text, without a chat template", choices=("auto", "none"))
    chat_template_kwargs: str | Mapping[str, Any] | None = option(
        None, 'variables for the chat template, as JSON: {"enable_thinking": false}; they are saved with the model'
    )
    template_date: str | None = option(None, "YYYY-MM-DD, for a template that prints it (default: the run's first day)")
    keep_special_tokens: bool = option(False, "leave special tokens in the text of replies, but for the last one")

    def __post_init__(self) -> None:
        if self.chat_template_kwargs is not None:
            try:
                text = json.dumps(template_kwargs(self.chat_template_kwargs), sort_keys=True)
            except ValueError as error:
                example = '{"enable_thinking": false}'
                raise UserError(f"--chat_template_kwargs {error}. Write it like this: {example}") from None
            object.__setattr__(self, "chat_template_kwargs", text)
        super().__post_init__()
        try:
            date.fromisoformat(self.template_date or "2000-01-01")
        except ValueError:
            raise UserError(
                f"--template_date is {self.template_date!r}, but must be a day such as 2025-01-31."
            ) from None
