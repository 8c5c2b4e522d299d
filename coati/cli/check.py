from coati.cli.command import Command
from coati.config.check import CheckConfig


def _check(config: CheckConfig) -> str:
    from coati.tools.check import check

    return check(config)


COMMANDS = dict.fromkeys(("check", "check ppo", "check grpo"), Command(CheckConfig, _check))
