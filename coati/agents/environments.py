"""The user's environments. Instances are made when they are needed, used for many trajectories, and closed once."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from coati.agents.tools import content_of
from coati.config.agents import Factory, Tool
from coati.config.plugins import located
from coati.data import Turn
from coati.errors import UserError, brief
from coati.images import Image, has_images, map_images
from coati.rewards import Reward
from coati.rewards.waiting import Fault, JobThread, TimedOut, call, in_thread
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # on every rank, because each has other instances

NOT_TOOLS = ("reset", "get_reward", "close")


class Broken(Exception):
    """A trajectory cannot go on, usually because its environment has failed, and is dropped."""


class Environment:
    """One instance of the user's class. All its code runs on one thread, as a database or a browser may need."""

    def __init__(self, name: str, factory: Factory, timeout: float) -> None:
        self.name, self.factory, self.timeout = name, factory, timeout
        self.instance: Any = None
        self.is_reusable = True
        self._thread = JobThread()

    def open(self) -> None:
        """Make the instance. This has no time limit, because it may have to start a container."""
        if self.instance is None:
            self._checked("()", lambda _: setattr(self, "instance", self.factory()), is_timed=False)

    def call(self, work: Callable[[Any], Any], is_timed: bool = True) -> Any:
        """Run `work(instance)` on the instance's thread, and return its result or raise a `Fault`."""
        try:
            return call(lambda: work(self.instance), self.timeout if is_timed else None, self._thread.submit)
        except TimedOut:  # that call may still change the instance, so no later trajectory gets it
            self._thread.close()
            self._thread, self.is_reusable = JobThread(), False
            raise

    def has(self, method: str) -> bool:
        return callable(getattr(self.instance, method, None))

    @property
    def tools(self) -> list[Tool]:
        methods = inspect.getmembers(type(self.instance), inspect.isfunction)  # of the class, so no property is run
        return [getattr(self.instance, name) for name, _ in methods if name[0] != "_" and name not in NOT_TOOLS]

    def reset(self, row: Mapping[str, Any], seed: int) -> Turn:
        """Return the first observation. `reset` gets the columns that it takes, and `seed` if the row has none."""
        self.open()
        arguments = row_arguments(inspect.signature(self.instance.reset), row, seed)
        observation = self._checked(".reset", lambda instance: instance.reset(**arguments))
        seen = self._read(".reset", "" if observation is None else observation)
        if seen is None:
            raise self._broken(f".reset must return an image, content parts, a text or None, not {observation!r:.80}")
        return seen

    def step(self, reply: str) -> tuple[Turn, float, bool]:
        result = self._checked(".step", lambda instance: instance.step(reply))
        with suppress(TypeError, ValueError, OverflowError):
            observation, reward, done = result
            seen = self._read(".step", "" if done else observation)
            if seen is not None and math.isfinite(reward):
                return seen, float(reward), bool(done)
        raise self._broken(f".step must return (text, finite reward, done), not {result!r:.80}")

    def final_reward(self) -> float | None:
        reward = self._checked(".get_reward", lambda instance: instance.get_reward())
        try:
            return None if reward is None else float(reward)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise self._broken(f".get_reward must return a number, not {reward!r:.80}") from None

    def close(self) -> None:
        job = self._thread.last_job
        if job and not job.done() and self.instance is not None:  # the run is ending in the middle of a call
            self._thread.close()
            self._thread = JobThread()
        try:
            self._checked(".close", lambda instance: self.has("close") and instance.close())
        except Broken as error:
            log.warning("%s.", error)
        self._thread.close()

    def _read(self, method: str, observation: Any) -> Turn | None:
        """Read an observation, which is a text, an image or a list of parts. Anything else gives None."""
        is_empty = isinstance(observation, list) and not observation
        try:
            return content_of("" if is_empty else observation, self.name + method)
        except UserError as error:
            raise self._broken(f"{method} gave what cannot be shown: {brief(error)}") from None

    def _checked(self, method: str, work: Callable[[Any], Any], is_timed: bool = True) -> Any:
        try:
            return self.call(work, is_timed)
        except TimedOut:
            raise self._broken(f"{method} gave no result within --tool_timeout {self.timeout:g}") from None
        except Fault as fault:
            raise self._broken(f"{method} raised {located(fault.__cause__ or fault)}") from None

    def _broken(self, problem: str) -> Broken:
        self.is_reusable = False
        return Broken(self.name + problem)


class Environments:
    """A pool of instances. Each trajectory has one to itself, from `reset` until it has been scored."""

    def __init__(self, factories: Mapping[str, Factory], flag: str, timeout: float) -> None:
        self.factories, self.flag, self.timeout = factories, flag, timeout
        self._all: list[Environment] = []

    def probe(self, name: str, methods: Sequence[str]) -> Environment:
        """Make the first instance of an environment, and refuse it unless it has these methods."""
        environment = self._new(name)
        try:
            environment.open()
        except Broken as error:
            raise UserError(f"{self.flag}: {error}. It must be made without arguments.") from None
        for method in methods:
            if not environment.has(method):
                cure = "Add one" if method == "reset" else "Add one, or give TRL's kind as --environment_factory"
                raise UserError(f"{self.flag} {name} has no {method} method. {cure}.")
        return environment

    def name_for(self, columns: Mapping[str, Any]) -> str:
        """Return the name of the environment that a row asks for."""
        if len(self.factories) == 1:
            return next(iter(self.factories))
        if not isinstance(name := columns.get("environment"), str) or name not in self.factories:
            known = ", ".join(map(str, self.factories))
            raise UserError(f"A row's environment is {name!r:.80}, but must be one of those of {self.flag}: {known}.")
        return name

    def deal(self, names: Sequence[str]) -> list[Environment]:
        """Hand out an instance for each name. Those that were handed out before count as free again."""
        self._close([environment for environment in self._all if not environment.is_reusable])
        free = {name: [environment for environment in self._all if environment.name == name] for name in self.factories}
        return [free[name].pop(0) if free[name] else self._new(name) for name in names]

    def close(self) -> None:
        self._close(list(self._all))

    def _new(self, name: str) -> Environment:
        self._all.append(Environment(name, self.factories[name], self.timeout))
        return self._all[-1]

    def _close(self, environments: list[Environment]) -> None:
        self._all = [environment for environment in self._all if environment not in environments]
        for closing in [in_thread(environment.close) for environment in environments]:
            closing.result()


class EnvironmentReward(Reward):
    """The sum of the rewards that an environment's `step` and `get_reward` have given."""

    def __call__(self, trajectories: Sequence[Trajectory]) -> list[float | None]:
        return [sum(trajectory.turn_rewards) if trajectory.turn_rewards else None for trajectory in trajectories]


def row_arguments(signature: inspect.Signature, row: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Copies of the columns that a function takes, and `seed` if it asks for one and the row has none."""
    named = signature.parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
    arguments = {"seed": seed} if "seed" in named else {}
    return arguments | {name: _copied(value) for name, value in row.items() if takes_all or name in named}


def _copied(value: Any) -> Any:
    """Copy a cell, because a group's trajectories share their row and an environment may change what it gets."""
    value = map_images(value, Image.open) if has_images(value) else value
    return deepcopy(value) if isinstance(value, list | dict) else value
