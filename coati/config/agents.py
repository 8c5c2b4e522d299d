"""Tools and environments, with which a sample has several turns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coati.config.options import Options, option, secret
from coati.errors import UserError

Tool = Callable[..., Any]
Factory = Callable[[], Any]
Factories = str | Factory | Mapping[str, Factory]


@dataclass(frozen=True, kw_only=True)
class ToolOptions(Options):
    tools: str | Tool | Sequence[str | Tool] | None = option(
        None, "FILE.py:NAME of each typed function that the model may call; they run with your rights"
    )
    mcp_server: str | Sequence[str] | None = secret(
        "MCP servers whose tools the model may call: for each, a command in quotes or a URL"
    )
    max_turns: int | None = option(None, "most turns that the model takes (default: as many as fit)", least=1)
    tool_timeout: float = option(60.0, "seconds for one call to a tool or an environment", above=0, most=86400)

    @property
    def is_multi_turn(self) -> bool:
        return self.tools is not None or self.mcp_server is not None


@dataclass(frozen=True, kw_only=True)
class EnvironmentOptions(ToolOptions):
    environment_factory: Factories | Sequence[Factories] | None = option(
        None, "FILE.py:CLASS with reset, maybe get_reward, and methods that are tools, as in TRL"
    )
    environment: Factories | Sequence[Factories] | None = option(
        None, "FILE.py:CLASS with reset(**row) and step(reply); among several, the environment column chooses"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.environment is not None and self.environment_factory is not None:
            raise UserError("--environment and --environment_factory are two kinds of environment. Give one of them.")

    @property
    def has_environment(self) -> bool:
        return self.environment is not None or self.environment_factory is not None

    @property
    def is_multi_turn(self) -> bool:
        return super().is_multi_turn or self.has_environment
