from coati.cli.command import Command

COMMANDS: dict[str, Command] = {}
