from coati.cli.command import Command
from coati.config.serving import ServeConfig


def _serve(config: ServeConfig) -> None:
    from coati.tools.serve import serve

    serve(config)


COMMANDS = {"serve": Command(ServeConfig, _serve)}
