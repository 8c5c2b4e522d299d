from dataclasses import dataclass

from coati.config.common import LABEL, REWARD_MODEL, ComputeConfig, LoadedModel, Location
from coati.config.options import option, required


@dataclass(frozen=True, kw_only=True)
class ServeConfig(ComputeConfig):
    """Serve a reward model over HTTP, for --reward_url or for OpenRLHF."""

    rm_path: Location | LoadedModel = required(REWARD_MODEL)
    rm_pretrain: Location | LoadedModel | None = option(None, "the model under a state-dict --rm_path")
    rm_label: str | None = option(None, LABEL)
    max_len: int | None = option(None, "cut texts to this many tokens (default: as in training)", least=2)
    host: str = option("127.0.0.1", "the address to listen on; anyone who can reach it may use the server")
    port: int = option(5000, "the port to listen on; 0 takes any free one", least=0, most=65535)
    max_request_mb: float = option(16.0, "refuse a request of more megabytes", above=0)
