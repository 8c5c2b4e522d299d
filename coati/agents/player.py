"""Begin and finish trajectories of several turns, with the tools and environments that the settings name."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any

from jinja2 import TemplateError

from coati.agents.context import ContextBuilder
from coati.agents.environments import Broken, Environment, EnvironmentReward, Environments
from coati.agents.interaction import Interaction, Limits
from coati.agents.loading import Imported, load_factories, load_tools, start_servers, with_served_tools
from coati.agents.prompts import environment_prompts
from coati.agents.tools import Toolbox, schemas_of, timed
from coati.config import RLConfig
from coati.config.agents import ToolOptions
from coati.config.lengths import Lengths
from coati.data import Codec, Conversation, EncodedPrompt, Turn
from coati.data.splits import PromptData, read_prompts
from coati.distributed.workers import Pending
from coati.errors import UserError
from coati.rewards import Reward
from coati.rewards.waiting import finished, in_thread
from coati.rollout import Request
from coati.seeding import derive
from coati.trajectory import Trajectory


class Player:
    """A task's tools and environments. It gives each trajectory an `Interaction`, which answers the policy's turns."""

    def __init__(
        self, config: ToolOptions, codec: Codec, max_seq_len: int, resources: ExitStack, imported: Imported
    ) -> None:
        """This may give the tokenizer a chat template, so call it before prompts are encoded.

        The environments and the MCP servers are closed with `resources`.
        """
        self.config, self.max_seq_len = config, max_seq_len
        self._playing: dict[Trajectory, Environment] = {}  # between `begin` and `finish`
        self.has_steps = getattr(config, "environment", None) is not None
        setting = "environment" if self.has_steps else "environment_factory"
        factories = load_factories(getattr(config, setting, None), f"--{setting}", imported)
        self.environments = Environments(factories, f"--{setting}", config.tool_timeout)
        resources.callback(self.environments.close)

        tools = load_tools(config, imported)
        self.functions = {getattr(tool, "__name__", ""): timed(tool, config.tool_timeout) for tool in tools}
        self.servers = servers = start_servers(config, resources)
        self.functions |= {name: function for server in servers for name, function in server.functions.items()}
        self.schemas = {"": with_served_tools(schemas_of(tools), servers)}  # by the environment's name
        self.reward: Reward | None = None  # what the environments give
        self.has_final_rewards = False  # an environment has `get_reward`, which `finish` calls
        for name in factories:
            probe = self.environments.probe(name, ("reset", "step") if self.has_steps else ("reset",))
            schemas = schemas_of(tools if self.has_steps else tools + probe.tools)
            self.schemas[name] = with_served_tools(schemas, servers)
            self.has_final_rewards |= probe.has("get_reward")
            if self.has_steps or self.has_final_rewards:
                self.reward = EnvironmentReward()

        check_template(config)
        codec.choose_template("auto", [Conversation((Turn("user", ""),), "dialogue")])
        if any(self.schemas.values()):
            codec.enable_tools()
            codec.reader.require_readable_calls()
        self.builder = ContextBuilder(codec)
        for schemas in self.schemas.values():
            self._require_room(schemas)

    def read_prompts(self, config: RLConfig, lengths: Lengths) -> Pending[PromptData]:
        """Read the config's prompts, and give the function that encodes them."""
        codec, names = self.builder.codec, list(self.environments.factories)
        if not names:
            return read_prompts(config, codec, lengths)
        encode = environment_prompts(config, codec, lengths, names)

        def check(item: EncodedPrompt) -> EncodedPrompt:
            self.environments.name_for(item.prompt.columns)  # refuses a row that names no environment
            return item

        def checked() -> PromptData:
            data = encode()
            for item in chain(data.prompts, data.held_out) if len(names) > 1 else ():
                check(item)
            if data.stream:
                data.stream.changes.append(check)
            return data

        return checked

    def begin(
        self, trajectories: Sequence[Trajectory], seed: int, max_new_tokens: int, group_size: int = 1
    ) -> list[tuple[Request, Interaction]]:
        """Reset an environment for each of this rank's new trajectories, and give their first turns.

        The samples of a group get the same seed for `reset`. A trajectory whose environment breaks gets no turn.
        """
        limits = Limits(max_new_tokens, self.max_seq_len, self.config.max_turns)
        self._playing = self._environments_for(trajectories)
        resets = {}
        for trajectory, environment in self._playing.items():
            reset_seed = derive(seed, "reset", trajectory.index // group_size)
            resets[trajectory] = in_thread(partial(environment.reset, self._row(trajectory), reset_seed))
        first_turns = []
        for trajectory in trajectories:
            trajectory.is_multi_turn = True
            toolbox = self.toolbox(self._playing.get(trajectory))
            game = self._playing[trajectory] if self.has_steps else None
            interaction = Interaction(trajectory, seed, self.builder, limits, toolbox, game)
            try:
                first_turns.append((interaction.begin(finished(resets[trajectory]) if resets else ""), interaction))
            except Broken as error:
                trajectory.fault = str(error)
        return first_turns

    def finish(self) -> None:
        """Collect the environments' last rewards. Each trajectory keeps its `environment` until the next `begin`."""
        for server in self.servers:
            server.require_answering()
        _add_final_rewards({trajectory: env for trajectory, env in self._playing.items() if not trajectory.fault})

    def schemas_for(self, trajectory: Trajectory) -> Sequence[Mapping[str, Any]]:
        """The tools that the policy was shown."""
        name = self.environments.name_for(trajectory.columns) if self.environments.factories else ""
        return self.schemas[name] or trajectory.source.seen.tools

    def toolbox(self, environment: Environment | None) -> Toolbox:
        """The tools of one trajectory: the run's functions, and the methods of its environment."""
        name, call_method = (environment.name, environment.call) if environment else ("", None)
        return Toolbox(self.schemas[name], self.functions, call_method)

    def _require_room(self, schemas: Sequence[Mapping[str, Any]]) -> None:
        with suppress(TemplateError):  # it may ask for more than a lone question, which the rows then show
            length = len(self.builder.first(Conversation((Turn("user", "?"),), "dialogue", schemas)).tokens)
            if length >= self.max_seq_len:
                problem = f"The template and the tools' schemas take {length} tokens"
                raise UserError(f"{problem}, which leaves no room in --max_seq_len {self.max_seq_len}. Raise it.")

    def _environments_for(self, trajectories: Sequence[Trajectory]) -> dict[Trajectory, Environment]:
        if not self.environments.factories:
            return {}
        names = [self.environments.name_for(trajectory.columns) for trajectory in trajectories]
        return dict(zip(trajectories, self.environments.deal(names), strict=True))

    def _row(self, trajectory: Trajectory) -> dict[str, Any]:
        """The arguments of `reset`: the prompt's row, without the column that chose the environment."""
        row = {"prompt": trajectory.prompt, **trajectory.columns}
        chooses = isinstance(name := row.get("environment"), str) and name in self.environments.factories
        return {key: value for key, value in row.items() if not (chooses and key == "environment")}


def _add_final_rewards(environments: Mapping[Trajectory, Environment]) -> None:
    """What `get_reward` gives counts as a reward for the last turn."""
    rewards = {
        trajectory: in_thread(env.final_reward) for trajectory, env in environments.items() if env.has("get_reward")
    }
    for trajectory, environment in environments.items():
        trajectory.environment = environment.instance
        try:
            if trajectory in rewards and (reward := finished(rewards[trajectory])) is not None:
                trajectory.turn_rewards = trajectory.turn_rewards or [0.0] * len(trajectory.turn_lengths)
                trajectory.turn_rewards[-1] += reward
        except Broken as error:
            trajectory.fault = str(error)


def check_template(config: object) -> None:
    if getattr(config, "template", None) == "none":
        raise UserError("--template none cannot tell turns apart, as tools and agents need. Leave it out.")
