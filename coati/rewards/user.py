"""Rewards that run the user's own code, which may hang, raise, or return something other than numbers."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from coati.config.plugins import located
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.rewards.base import Reward, RewardError
from coati.rewards.event_loop import in_background
from coati.rewards.waiting import Waiter
from coati.trajectory import Trajectory


class UserReward(Reward):
    """Waits for the user's code under a time limit, and checks what it returns."""

    def __init__(self, label: str, world: World, timeout: float | None) -> None:
        self.label = label
        self.waiter = Waiter(world, label, timeout)

    def wait_for(self, pending: Pending[Any], completions: Sequence[Trajectory]) -> list[float | None]:
        """All ranks call this together."""
        return self.waiter.run(partial(self._checked, pending, completions))

    def culprit(self, completions: Sequence[Trajectory], error: BaseException) -> Trajectory | None:
        """The sample that has caused `error`, if that can be found out."""
        return None

    def _checked(self, pending: Pending[Any], completions: Sequence[Trajectory]) -> list[float | None]:
        try:
            result = pending()
        except (Exception, SystemExit) as error:
            culprit = self.culprit(completions, error)
            where = f"for {_described(culprit)}" if culprit else _batch_of(completions)
            raise RewardError(f"{self.label} raised {located(error)}, {where}. Fix the function.") from error
        try:
            values = list(result)
        except TypeError:
            values = None
        if values is None or isinstance(result, str | Mapping):
            problem = f"{self.label} must return a list of numbers, not {result!r:.80}"
            raise RewardError(f"{problem}, {_batch_of(completions)}.")
        if len(values) != len(completions):
            counts = f"{len(values)} rewards for {len(completions)} completions, {_batch_of(completions)}"
            raise RewardError(f"{self.label} returned {counts}. Return one number for each.")
        return list(map(self._number, values, completions))

    def _number(self, value: Any, completion: Trajectory) -> float | None:
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            problem = f"{self.label} must return a list of numbers, but gave {value!r:.80}"
            raise RewardError(f"{problem} for {_described(completion)}. Fix the function.") from None


class SubclassReward(UserReward):
    """The user's own subclass of `Reward`.

    It may talk to the other ranks. So every rank calls it exactly once for each batch, even a rank without samples.
    """

    def __init__(self, reward: Reward, label: str, world: World, timeout: float | None) -> None:
        super().__init__(label, world, timeout)
        self.reward = reward

    def __call__(self, completions: Sequence[Trajectory]) -> list[float | None]:
        return self.wait_for(partial(result_of, partial(self.reward, list(completions))), completions)


def result_of(call: Callable[[], Any]) -> Any:
    result = call()
    if inspect.isawaitable(result):  # as from a plain wrapper around an async function
        return in_background(lambda: result)()
    return list(result) if isinstance(result, Iterator) else result  # a generator fails only when it is read


def _described(completion: Trajectory) -> str:
    return f"the prompt {completion.prompt!r:.200} and the completion {completion.text!r:.200}"


def _batch_of(completions: Sequence[Trajectory]) -> str:
    return f"in the batch that starts with {_described(completions[0])}" if completions else "in an empty batch"
