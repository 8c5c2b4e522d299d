"""How messages become tokens, and replies text."""

from dataclasses import dataclass

from coati.config.options import Options, option


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(Options):
    template: str = option("auto", "none forces plain text, without a chat template", choices=("auto", "none"))
