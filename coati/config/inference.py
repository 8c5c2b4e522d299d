"""Using a trained model: to score rows, to chat, or as a server."""

from dataclasses import dataclass, fields

from coati.config.agents import ToolOptions
from coati.config.common import LABEL, REWARD_MODEL, STATE_DICT, ComputeConfig, LoadedModel, Location
from coati.config.data import DATA, DataOptions, Dataset
from coati.config.options import option, required, secret
from coati.config.sampling import SamplingConfig
from coati.config.templates import TemplateOptions
from coati.errors import UserError

_FOR_REWARDS = ("rm_pretrain", "rm_label", "max_len")
_FOR_REPLIES = ("api_key", "max_seq_len", *(item.name for item in fields(SamplingConfig) + fields(TemplateOptions)))


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(DataOptions, ComputeConfig):
    """Score texts or pairs with a reward model: a JSON line for each row."""

    rm_path: Location | LoadedModel = required(REWARD_MODEL)
    rm_pretrain: Location | LoadedModel | None = option(None, "the model under a state-dict --rm_path")
    dataset: Dataset = required(DATA)
    rm_label: str | None = option(None, LABEL)
    batch_size: int = option(64, "rows scored at a time", least=1)
    max_len: int | None = option(None, "cut texts to this many tokens (default: as in training)", least=2)


@dataclass(frozen=True, kw_only=True)
class ChatConfig(ToolOptions, TemplateOptions, SamplingConfig, ComputeConfig):
    """Talk to a model, or to two side by side. With --input, print one reply."""

    pretrain: Location | LoadedModel = required("a hub name, a model folder or an adapter folder")
    input: str | None = option(None, "the prompt (default: a dialogue, read from the terminal or a pipe)")
    image: tuple[Location, ...] = option((), "image files that go with the first message")
    system: str | None = option(None, "a system prompt")
    model_path: Location | None = option(None, STATE_DICT)
    model: str | None = option(None, "the model's family; inferred from --pretrain")
    seed: int = option(0, "decides the sampling")
    compare: Location | LoadedModel | None = option(
        None, "a second model, whose replies are shown beside the first one's"
    )
    rm_path: Location | LoadedModel | None = option(None, f"score each reply with {REWARD_MODEL}")
    rm_pretrain: Location | LoadedModel | None = option(None, "the model under a state-dict --rm_path")
    rm_label: str | None = option(None, LABEL)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("rm_pretrain", "rm_label"):
            if getattr(self, name) and not self.rm_path:
                raise UserError(f"--{name} is given, but no reward model. Give --rm_path, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class ServeConfig(TemplateOptions, SamplingConfig, ComputeConfig):
    """Serve a language model to OpenAI's clients, or a reward model for --reward_url and OpenRLHF."""

    pretrain: Location | LoadedModel | None = option(None, "a hub name, a model folder or an adapter folder")
    api_key: str | None = secret(
        "the key that clients of --pretrain must send, best as env:NAME; needed beyond loopback"
    )
    max_seq_len: int | None = option(None, "most tokens in a request and its reply (default: the context)", least=2)
    seed: int = option(0, "decides the sampling of requests that have no seed")
    rm_path: Location | LoadedModel | None = option(None, REWARD_MODEL)
    rm_pretrain: Location | LoadedModel | None = option(None, "the model under a state-dict --rm_path")
    rm_label: str | None = option(None, LABEL)
    max_len: int | None = option(None, "cut texts to this many tokens (default: as in training)", least=2)
    host: str = option("127.0.0.1", "the address to listen on; anyone who can reach it may use a reward model")
    port: int = option(5000, "the port to listen on; 0 takes any free one", least=0, most=65535)
    max_request_mb: float = option(16.0, "refuse a request of more megabytes", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.pretrain is None) == (self.rm_path is None):
            raise UserError("Give one model to serve: a language model as --pretrain, or a reward model as --rm_path.")
        unused, kind = (_FOR_REWARDS, "--rm_path") if self.rm_path is None else (_FOR_REPLIES, "--pretrain")
        for name in unused:
            if getattr(self, name) != getattr(ServeConfig, name):
                raise UserError(f"--{name} is for serving {kind}. Leave it out.")
