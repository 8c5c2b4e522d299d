"""`coati serve`: a language model behind an OpenAI-compatible endpoint, or a reward model behind HTTP."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

from coati.config.inference import ServeConfig
from coati.distributed.terminal import print_result
from coati.distributed.world import World
from coati.errors import UserError, brief
from coati.runs.console import console
from coati.tools.serve.model import ModelServer
from coati.tools.serve.rewards import RewardServer


def serve(config: ServeConfig) -> None:
    """Print the URL once the model is ready, and answer until interrupted."""
    with console(World.alone()), open_server(config) as server:
        print_result(server.url)
        server.run()


@contextmanager
def open_server(config: ServeConfig) -> Iterator[ModelServer | RewardServer]:
    with _listen(config.host, config.port) as listener:  # first, so that a taken port shows before the weights load
        if config.pretrain is None:
            yield RewardServer(config, listener)
        else:
            with closing(ModelServer(config, listener)) as server:
                yield server


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, TypeError, ValueError) as error:  # a TypeError is for a host that cannot be encoded
        place = f"--host {host} --port {port}"
        raise UserError(f"Cannot listen on {place}: {brief(error)}. Choose another address or port.") from None
