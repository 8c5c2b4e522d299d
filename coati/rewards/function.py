"""Rewards that run the user's code, which may hang, raise, or return something other than numbers."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import Any

from coati.config.plugins import located
from coati.data.columns import is_blank
from coati.distributed.workers import Pending
from coati.errors import UserError
from coati.images import Image, has_images, map_images
from coati.rewards.base import Reward, RewardContext, RewardError, Score
from coati.rewards.checks import CHECKS, require_inputs
from coati.rewards.waiting import Deadline, Waiter, awaited, in_event_loop
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

Extras = dict[str, list[Any]]  # the columns that a function has passed to `log_extra`

SIGNATURE = "fn(prompts, completions, **other_columns)"
_TRAJECTORY_ARGUMENTS: dict[str, Callable[[Trajectory], Any]] = {
    "prompts": lambda trajectory: trajectory.prompt,
    "completions": lambda trajectory: trajectory.text if _is_text(trajectory) else _copied(trajectory.messages),
    "completion_ids": lambda trajectory: trajectory.completion_ids,
}
_RUN_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")


class SubclassReward(Reward):
    """The user's subclass of `Reward`, under a time limit and with its results checked.

    It may talk to the other ranks, so every rank calls it exactly once for each batch, even for an empty one.
    """

    def __init__(self, reward: Reward, waiter: Waiter) -> None:
        self.reward, self.waiter = reward, waiter

    def __call__(self, trajectories: Sequence[Trajectory]) -> list[float | None]:
        pending = partial(_result_of, partial(self.reward, list(trajectories)))
        return self.waiter.run(partial(_checked, self.waiter.label, pending, trajectories))


class FunctionReward(Reward):
    """A reward function, which is called as TRL calls it. `columns` are the other columns of the data."""

    def __init__(
        self, function: Callable[..., Any], columns: Iterable[str], context: RewardContext, waiter: Waiter
    ) -> None:
        self.function, self.context, self.waiter, self.label = function, context, waiter, waiter.label
        columns = sorted(set(columns) - {*_TRAJECTORY_ARGUMENTS, *_RUN_ARGUMENTS})
        if function in CHECKS.values():
            require_inputs(function.__name__, columns)
        if context.has_environments:
            columns.append("environments")
        named = inspect.signature(function).parameters
        if "images" not in columns and ("image" in columns or "images" in named):
            columns.append("images")
        self.takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
        self.positional, self.keywords = self._parameters(columns)

    def start_scores(self, trajectories: Sequence[Trajectory]) -> Pending[list[Score]]:
        extras: Extras = {}
        pending = self._start(trajectories, extras) if trajectories else list

        def scores() -> list[Score]:
            values = self.waiter.run(partial(_checked, self.label, pending, trajectories, self._fails_alone))
            for column, cells in extras.items():
                if len(cells) == len(trajectories):
                    self.context.extras[column] = cells
                else:
                    counts = f"{len(cells)} values for {len(trajectories)} completions"
                    log.warning("%s gave log_extra %s, so %r is not logged.", self.label, counts, column)
            return list(map(Score.of, values))

        return scores

    def _parameters(self, columns: list[str]) -> tuple[list[str], list[str]]:
        """Find the arguments that the function takes by position, and those that it takes by name."""
        signature, texts = inspect.signature(self.function), ["prompts", "completions"]
        named = signature.parameters
        offered = (*_TRAJECTORY_ARGUMENTS, *columns, *_RUN_ARGUMENTS)
        names = [name for name in offered if self.takes_all or name in named]
        others = [name for name in names if name not in texts]
        # A function may call its first two parameters what it likes.
        if named.keys().isdisjoint(texts) and not _mismatch(signature, texts, others):
            return texts, others
        if problem := _mismatch(signature, [], names) if names else "it takes none of these":
            found = ", ".join(columns) or "none"
            raise UserError(f"{self.label} must be {SIGNATURE}: {problem}. The data's other columns: {found}.")
        return [], names

    def _argument(self, name: str, trajectories: Sequence[Trajectory], extras: Extras) -> Any:
        context = self.context
        if name == "completions" and self.function in CHECKS.values():  # the text may not show what is reasoning
            return [[{"role": "assistant", "content": trajectory.answer}] for trajectory in trajectories]
        if name in _TRAJECTORY_ARGUMENTS:
            return list(map(_TRAJECTORY_ARGUMENTS[name], trajectories))
        if name == "environments" and context.has_environments:
            return [trajectory.environment for trajectory in trajectories]
        if name == "log_metric":
            return lambda name, value: context.metrics.setdefault(name, []).append(float(value))
        if name == "log_extra":
            return lambda column, values: extras.setdefault(column, []).extend(values)
        if name == "trainer_state":
            from transformers import TrainerState

            state = TrainerState(epoch=context.epoch, global_step=context.step, max_steps=context.total_steps)
            state.is_world_process_zero = context.world.is_main
            return state
        if name == "images":
            return list(map(_images_of, trajectories))
        return [trajectory.columns.get(name) for trajectory in trajectories]

    def _start(self, trajectories: Sequence[Trajectory], extras: Extras) -> Pending[Any]:
        """Start an async function now. Any other runs when its result is asked for, on the thread that asks."""
        positional = [self._argument(name, trajectories, extras) for name in self.positional]
        keywords = {name: self._argument(name, trajectories, extras) for name in self.keywords}
        if self.function not in CHECKS.values() and any(map(_has_images, trajectories)):
            keywords |= {"images": self._argument("images", trajectories, extras)} if self.takes_all else {}
            positional, keywords = map_images([positional, keywords], cache(Image.open))  # a group shares its own
        call = partial(self.function, *positional, **keywords)
        if any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__))):
            future = in_event_loop(call)
            return lambda: Deadline().wait(future).result()
        return partial(_result_of, call)

    def _fails_alone(self, trajectory: Trajectory, error: BaseException) -> bool:
        """Tell whether this one trajectory is enough to make the function raise `error`."""
        try:
            self._start([trajectory], {})()
        except (Exception, SystemExit) as again:
            return located(again) == located(error)
        return False


def _result_of(call: Callable[[], Any]) -> Any:
    result = awaited(call(), Deadline())  # a plain function may wrap an async one
    return list(result) if isinstance(result, Iterator) else result  # a generator fails only when it is read


def _checked(
    label: str,
    pending: Pending[Any],
    trajectories: Sequence[Trajectory],
    is_to_blame: Callable[[Trajectory, BaseException], bool] = lambda *_: False,
) -> list[float | None]:
    """Wait for the user's rewards. Unless each trajectory gets a number or None, raise a `RewardError`."""
    try:
        result = pending()
    except (Exception, SystemExit) as error:
        culprit = next((trajectory for trajectory in trajectories if is_to_blame(trajectory, error)), None)
        where = f"for {_described(culprit)}" if culprit else _in_batch(trajectories)
        raise RewardError(f"{label} raised {located(error)}, {where}. Fix the function.") from error
    try:
        values = list(result)
    except TypeError:
        values = None
    if values is None or isinstance(result, str | Mapping):
        raise RewardError(f"{label} must return a list of numbers, not {result!r:.80}, {_in_batch(trajectories)}.")
    if len(values) != len(trajectories):
        counts = f"{len(values)} rewards for {len(trajectories)} completions, {_in_batch(trajectories)}"
        raise RewardError(f"{label} returned {counts}. Return one number for each.")
    for index, value in enumerate(values):
        try:
            values[index] = None if value is None else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            problem = f"{label} must return a list of numbers, but gave {value!r:.80}"
            raise RewardError(f"{problem} for {_described(trajectories[index])}. Fix the function.") from None
    return values


def _described(trajectory: Trajectory) -> str:
    return f"the prompt {trajectory.prompt!r:.200} and the completion {trajectory.text!r:.200}"


def _in_batch(trajectories: Sequence[Trajectory]) -> str:
    return f"in the batch that starts with {_described(trajectories[0])}" if trajectories else "in an empty batch"


def _copied(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The function may change what it gets. An image is not copied, since that would read it."""
    return map_images(messages, lambda image: image) if has_images(messages) else deepcopy(messages)


def _images_of(trajectory: Trajectory) -> Any:
    """The prompt's images, however its row gave them. An old --data_version hands that column on unread."""
    given = trajectory.columns.get("images")
    return trajectory.source.prompt.conversation.images or ([] if is_blank(given) else given)


def _has_images(trajectory: Trajectory) -> bool:
    return bool(trajectory.source.prompt.conversation.images) or has_images(trajectory.messages)


def _is_text(trajectory: Trajectory) -> bool:
    return isinstance(trajectory.prompt, str) and not trajectory.is_multi_turn


def _mismatch(signature: inspect.Signature, positional: list[str], keywords: list[str]) -> str | None:
    """Say why a function with this signature cannot take these arguments. None if it can."""
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None
