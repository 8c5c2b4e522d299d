"""Play many samples side by side, with the tools and environments that the settings name."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any

from jinja2 import TemplateError

from coati.agents.calls import finished, in_thread
from coati.agents.context import ContextBuilder
from coati.agents.environments import Broken, Environment, EnvironmentReward, Environments
from coati.agents.interaction import Interaction, Limits
from coati.agents.loading import Imported, load_factories, load_tools
from coati.agents.prompts import environment_prompts
from coati.agents.tools import Toolbox, schemas_of
from coati.config import RLConfig
from coati.config.agents import ToolOptions
from coati.config.lengths import Lengths
from coati.data import Codec, Conversation, EncodedPrompt, Turn
from coati.data.splits import PromptData, encoded_prompts
from coati.errors import TrainingError, UserError
from coati.rewards import Reward
from coati.rollout import Rollout, Sampling
from coati.rollout.base import Request
from coati.seeding import derive
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

MOST_DROPPED_IN_A_ROW = 16  # samples; and more than two prompts' worth, so that one bad row stops nothing


class Player:
    def __init__(
        self, config: ToolOptions, codec: Codec, max_seq_len: int, resources: ExitStack, imported: Imported
    ) -> None:
        """It may give the tokenizer a template, so make it before prompts are encoded. It holds no collective.

        The environments are closed with `resources`.
        """
        self.config, self.max_seq_len = config, max_seq_len
        self._dropped_in_a_row = 0
        self.has_steps = getattr(config, "environment", None) is not None
        setting = "environment" if self.has_steps else "environment_factory"
        factories = load_factories(getattr(config, setting, None), f"--{setting}", imported)
        self.environments = Environments(factories, f"--{setting}", config.tool_timeout)
        resources.callback(self.environments.close)

        tools = load_tools(config, imported)
        self.functions = {getattr(tool, "__name__", ""): tool for tool in tools}
        self.schemas = {"": schemas_of(tools)}  # by the environment's name
        self.reward: Reward | None = None  # what the environments give
        for name in factories:
            probe = self.environments.probe(name, ("reset", "step") if self.has_steps else ("reset",))
            self.schemas[name] = schemas_of(tools if self.has_steps else tools + probe.tools)
            if self.has_steps or probe.has("get_reward"):
                self.reward = EnvironmentReward()

        check_template(config)
        codec.choose_template("auto", [Conversation((Turn("user", ""),), "dialogue")])
        if any(self.schemas.values()):
            codec.enable_tools()
            codec.reader.require_readable_calls()
        self.builder = ContextBuilder(codec)
        for schemas in self.schemas.values():
            self._require_room(schemas)

    def require_reward(self, others: Sequence[object]) -> None:
        if not others and not self.reward:
            raise UserError("--environment_factory has no get_reward method. Add one, or give --reward_fn.")

    def prompts(self, config: RLConfig, lengths: Lengths) -> PromptData:
        """The config's data. A row that names no environment is refused now, before any time is spent."""
        codec, names = self.builder.codec, list(self.environments.factories)
        if not names:
            return encoded_prompts(config, codec, lengths)
        data = environment_prompts(config, codec, lengths, names)
        for item in chain(data.prompts, data.held_out) if len(names) > 1 else ():
            self.environments.name_for(item.prompt.columns)
        return data

    def play(
        self, rollout: Rollout, sampling: Sampling, prompts: Mapping[int, EncodedPrompt], seed: int, group_size: int = 1
    ) -> list[Trajectory]:
        """This rank's prompts, by their samples' numbers -> trajectories with no reward yet. All ranks call this.

        Each keeps its `environment` as it ended, until the next call.
        """
        limits = Limits(sampling.max_new_tokens, self.max_seq_len, self.config.max_turns)
        trajectories = [Trajectory(prompt, [], "", index=i, is_multi_turn=True) for i, prompt in prompts.items()]
        interactions: list[Interaction] = []
        requests: list[Request] = []
        with rollout.world.sync_errors():
            environments = self._environments_for(trajectories)
            resets = {
                own: in_thread(partial(each.reset, self._row(own), derive(seed, "reset", own.index // group_size)))
                for own, each in environments.items()
            }
            for own in trajectories:
                environment = environments.get(own)
                game = environment if self.has_steps else None
                interaction = Interaction(own, seed, self.builder, limits, self._toolbox(environment), game)
                try:
                    requests.append(interaction.begin(finished(resets[own]) if resets else ""))
                    interactions.append(interaction)
                except Broken as error:
                    own.fault = str(error)
        rollout.interact(requests, sampling, lambda row, reply: interactions[row].respond(reply))
        with rollout.world.sync_errors():
            _finish({own: each for own, each in environments.items() if not own.fault})
        outcomes = sorted(rollout.world.pooled([(own.index, own.fault) for own in trajectories])[0])
        self._count_faults([fault for _, fault in outcomes], max(MOST_DROPPED_IN_A_ROW, 2 * group_size + 1))
        return trajectories

    def _require_room(self, schemas: Sequence[Mapping[str, Any]]) -> None:
        with suppress(TemplateError):  # it may ask for more than a lone question, which the rows then show
            length = len(self.builder.first(Conversation((Turn("user", "?"),), "dialogue", schemas)).tokens)
            if length >= self.max_seq_len:
                problem = f"The template and the tools' schemas take {length} tokens"
                raise UserError(f"{problem}, which leaves no room in --max_seq_len {self.max_seq_len}. Raise it.")

    def _count_faults(self, faults: Sequence[str | None], most: int) -> None:
        """Those of all ranks, in the samples' order."""
        for fault in faults:
            self._dropped_in_a_row = self._dropped_in_a_row + 1 if fault else 0
            if self._dropped_in_a_row >= most:
                raise TrainingError.on_every_rank(f"{most} samples in a row were dropped. Fix this first: {fault}.")
        if found := list(filter(None, faults)):
            log.warning("Dropped %d of %d samples. The first: %s.", len(found), len(faults), found[0])

    def _environments_for(self, trajectories: list[Trajectory]) -> dict[Trajectory, Environment]:
        if not self.environments.factories:
            return {}
        names = [self.environments.name_for(own.columns) for own in trajectories]
        return dict(zip(trajectories, self.environments.deal(names), strict=True))

    def _row(self, trajectory: Trajectory) -> dict[str, Any]:
        row = {"prompt": trajectory.prompt, **trajectory.columns}
        chooses = isinstance(name := row.get("environment"), str) and name in self.environments.factories
        return {key: value for key, value in row.items() if not (chooses and key == "environment")}

    def _toolbox(self, environment: Environment | None) -> Toolbox:
        name, call_method = (environment.name, environment.call) if environment else ("", None)
        return Toolbox(self.schemas[name], self.functions, self.config.tool_timeout, call_method)


def _finish(environments: Mapping[Trajectory, Environment]) -> None:
    """What `get_reward` gives is a reward for the last turn."""
    rewards = {own: in_thread(each.final_reward) for own, each in environments.items() if each.has("get_reward")}
    for own, environment in environments.items():
        own.environment = environment.instance
        try:
            if own in rewards and (reward := finished(rewards[own])) is not None:
                own.turn_rewards = own.turn_rewards or [0.0] * len(own.turn_lengths)
                own.turn_rewards[-1] += reward
        except Broken as error:
            own.fault = str(error)


def check_template(config: object) -> None:
    if getattr(config, "template", None) == "none":
        raise UserError("--template none cannot tell turns apart, as tools and environments need. Leave it out.")
