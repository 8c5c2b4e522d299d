from typing import Any

from coati.cli.command import Command
from coati.config.plan import PLAN_CONFIGS


def _plan(config: Any) -> str:
    from coati.tools.plan import describe

    return describe(config)


COMMANDS = {
    "plan": Command(PLAN_CONFIGS["ppo"], _plan),
    **{f"plan {command}": Command(config, _plan) for command, config in PLAN_CONFIGS.items()},
}
