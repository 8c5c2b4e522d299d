"""A task that the user's own agent plays."""

from collections.abc import Mapping, Sequence
from typing import Any

from coati.agents.context import ContextBuilder
from coati.agents.environments import EnvironmentReward
from coati.agents.loading import Imported, load_agent
from coati.agents.player import check_template
from coati.agents.prompts import environment_prompts
from coati.config import RLConfig
from coati.config.lengths import Lengths
from coati.data import Codec, Conversation, Prompt, Turn
from coati.data.splits import PromptData
from coati.distributed.workers import Pending
from coati.endpoint.chat_completions import sent_message
from coati.endpoint.programs import Command, Function, Program
from coati.strategies.compute import Compute
from coati.trajectory import Trajectory


class AgentReward(EnvironmentReward):
    """What the agent has returned."""


class AgentPlayer:
    """The counterpart of `Player` for --agent and --agent_command. `RunningAgents` plays its trajectories."""

    has_final_rewards = True  # a sample can still be dropped after its last turn
    must_give_reward = False  # a run that learns from rewards sets this, if the task has no other

    def __init__(self, config: RLConfig, codec: Codec, imported: Imported, compute: Compute) -> None:
        """This may give the tokenizer a chat template, so call it before prompts are encoded."""
        self.config, self.reward = config, AgentReward()
        self.program: Program = (
            Command(config.agent_command) if config.agent_command else Function(load_agent(config, imported))
        )
        self.builder = chat_builder(config, codec)
        self.patience = _usual_patience(config, compute) if config.agent_patience is None else config.agent_patience

    def read_prompts(self, config: RLConfig, lengths: Lengths) -> Pending[PromptData]:
        """Read the config's rows, and give the function that encodes them. A row needs no prompt."""
        encode = environment_prompts(config, self.builder.codec, lengths, names=())

        def checked() -> PromptData:
            data = encode()
            for item in (*data.prompts[:1], *data.held_out[:1]):
                self.program.check(row_of(item.prompt))
            return data

        return checked

    def schemas_for(self, trajectory: Trajectory) -> Sequence[Mapping[str, Any]]:
        return trajectory.source.seen.tools


def _usual_patience(config: RLConfig, compute: Compute) -> float:
    """In half precision, other neighbours in a batch are enough to tip a token. On a GPU, no run repeats anyway."""
    needs_same_batches = compute.world.device.type == "cpu" and compute.dtype.itemsize < 4
    return min(60.0 if needs_same_batches else 1.0, config.agent_timeout / 10)


def chat_builder(config: object, codec: Codec) -> ContextBuilder:
    """Make sure that the model has a chat template which can show tools, since any call may bring some."""
    check_template(config)
    codec.choose_template("auto", [Conversation((Turn("user", ""),), "dialogue")])
    codec.enable_tools()
    return ContextBuilder(codec)


def row_of(prompt: Prompt) -> dict[str, Any]:
    """What an agent is given. Its `prompt` can be sent to the endpoint as it is, with any images."""
    conversation = prompt.conversation
    if all(turn.is_empty for turn in conversation.turns):
        return dict(prompt.columns)
    is_text = isinstance(prompt.original, str) and not conversation.images
    return {**prompt.columns, "prompt": prompt.original if is_text else list(map(sent_message, conversation.turns))}
