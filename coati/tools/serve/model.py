"""A finished model behind the endpoint that agents call in training."""

import socket
from pathlib import Path

from coati.agents.interaction import Limits
from coati.assembly.builders import codec_of, spec_of, with_own_tokenizer
from coati.config.inference import ServeConfig
from coati.config.secrets import from_environment
from coati.distributed.world import World
from coati.endpoint.player import chat_builder
from coati.endpoint.server import Endpoint, is_loopback
from coati.endpoint.serving import Service, SharedSession
from coati.errors import UserError
from coati.models import ActorNetwork
from coati.models.lengths import TURN_TOKENS, context_of, within_context
from coati.recipes.builders import open_source, start_strategy
from coati.rollout import NativeRollout, Sampling


class ModelServer:
    """It listens from the start, and answers while `run` is running."""

    def __init__(self, config: ServeConfig, listener: socket.socket) -> None:
        assert config.pretrain is not None
        key = config.api_key and from_environment(config.api_key, "--api_key")
        if not key and not is_loopback(listener.getsockname()[0]):
            cure = "Put one in a variable, and give --api_key env:NAME"
            raise UserError(f"--host {config.host} can be reached from other hosts, so it needs a key. {cure}.")
        strategy = start_strategy(config, World.alone())
        source = with_own_tokenizer(open_source(config, config.pretrain, "--pretrain").as_language_model())
        builder = chat_builder(config, codec_of(source, config))
        context = (
            within_context(config.max_seq_len, "--max_seq_len", source) if config.max_seq_len else context_of(source)
        )
        limits = Limits(config.max_new_tokens or TURN_TOKENS, context, max_turns=None)
        rollout = NativeRollout(strategy.prepare(spec_of(ActorNetwork, source)))
        sampling = Sampling.of(config, builder.codec, limits.max_new_tokens, context)

        name = str(config.pretrain) if isinstance(config.pretrain, str | Path) else "policy"
        self.endpoint, session = (
            Endpoint(listener, name, config.max_request_mb),
            SharedSession(builder, limits, config.seed),
        )
        if key:
            self.endpoint.open(key, session)
        else:
            self.endpoint.keyless = session
        self.url, self._service = self.endpoint.base_url, Service(self.endpoint, rollout, sampling)

    def run(self) -> None:
        self._service.run()

    def close(self) -> None:
        self.endpoint.close()
