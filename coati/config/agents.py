"""Tools, environments and agents, with which a sample has several turns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coati.config.options import Options, option, secret
from coati.errors import UserError

Tool = Callable[..., Any]
TimedTool = Callable[[Mapping[str, Any]], Any]  # it takes a call's arguments, and returns in time or raises a `Fault`
Factory = Callable[[], Any]
Factories = str | Factory | Mapping[str, Factory]

AGENTS = ("agent", "agent_command")
ANSWERERS = ("tools", "mcp_server", "environment", "environment_factory")  # they answer turns in coati's own loop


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

    agent: str | Callable[..., Any] | None = option(
        None,
        "FILE.py:NAME of your own agent, solve(base_url, api_key, **row), which calls the model and gives a reward",
    )
    agent_command: str | None = option(
        None, "your own agent as a command in quotes; it gets OPENAI_BASE_URL, OPENAI_API_KEY, and its row on stdin"
    )
    agent_timeout: float = option(900.0, "seconds for an agent's whole trajectory", above=0, most=10**6)
    agent_patience: float | None = option(
        None,
        "seconds that calls wait for slower agents, so that a run repeats (default: 1, or 60 in bf16 on a CPU)",
        least=0,
        most=600,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [name for name in (*AGENTS, *ANSWERERS) if getattr(self, name) is not None]
        if self.has_agent and len(given) > 1:
            raise UserError(f"--{given[0]} plays its trajectories by itself, so it does not go with --{given[1]}.")
        if self.environment is not None and self.environment_factory is not None:
            raise UserError("--environment and --environment_factory are two kinds of environment. Give one of them.")

    @property
    def has_environment(self) -> bool:
        return self.environment is not None or self.environment_factory is not None

    @property
    def has_agent(self) -> bool:
        return self.agent is not None or self.agent_command is not None

    @property
    def is_self_contained(self) -> bool:
        """Whether the user's code may set each task and give its reward, so that a run needs no prompts or rewards."""
        return self.has_environment or self.has_agent

    @property
    def is_multi_turn(self) -> bool:
        return super().is_multi_turn or self.is_self_contained
