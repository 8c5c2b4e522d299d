"""A reward that is a function, called as TRL calls it."""

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from coati.config.plugins import located
from coati.distributed.workers import Pending
from coati.errors import UserError
from coati.rewards.base import RewardContext
from coati.rewards.checks import CHECKS, require_inputs
from coati.rewards.event_loop import in_background
from coati.rewards.user import UserReward, result_of
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

Extras = dict[str, list[Any]]

SIGNATURE = "fn(prompts, completions, **other_columns)"
_LISTS: dict[str, Callable[[Trajectory], Any]] = {
    "prompts": lambda sample: sample.prompt,
    "completions": lambda sample: sample.text if _is_text(sample) else deepcopy(sample.messages),
    "completion_ids": lambda sample: sample.completion_ids,
}
_OF_THE_RUN = ("trainer_state", "log_metric", "log_extra")


class FunctionReward(UserReward):
    def __init__(
        self,
        function: Callable[..., Any],
        label: str,
        columns: Iterable[str],
        context: RewardContext,
        timeout: float | None = None,
    ) -> None:
        """`label` names the function in messages. `columns` are those of the data."""
        super().__init__(label, context.world, timeout)
        columns = sorted(set(columns) - {*_LISTS, *_OF_THE_RUN})
        if function in CHECKS.values():
            require_inputs(function.__name__, columns)
        self.function, self.context = function, context
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.names, self.positional = self._parameters([*columns, *["environments"] * context.has_environments])

    def __call__(self, completions: Sequence[Trajectory]) -> list[float | None]:
        return self.start(completions)()

    def start(self, completions: Sequence[Trajectory]) -> Pending[list[float | None]]:
        if not completions:
            return partial(self.waiter.run, list)
        extras: Extras = {}
        return partial(self._finish, self._begin(completions, extras), completions, extras)

    def _parameters(self, columns: list[str]) -> tuple[list[str], bool]:
        """What the function takes by name, and whether the prompts and completions go before that, by position."""
        signature = inspect.signature(self.function)
        named = signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
        names = [name for name in (*_LISTS, *columns, *_OF_THE_RUN) if takes_all or name in named]
        others = [name for name in names if name not in ("prompts", "completions")]
        # A function may call its first two parameters what it likes.
        if not {"prompts", "completions"} & named.keys() and not _mismatch(signature, 2, others):
            return others, True
        if problem := _mismatch(signature, 0, names) if names else "it takes none of these":
            found = ", ".join(columns) or "none"
            raise UserError(f"{self.label} must be {SIGNATURE}: {problem}. The data's other columns: {found}.")
        return names, False

    def _argument(self, name: str, completions: Sequence[Trajectory], extras: Extras) -> Any:
        context = self.context
        if name == "completions" and self.function in CHECKS.values():  # the text alone may not show what is a thought
            return [[{"role": "assistant", "content": completion.answer}] for completion in completions]
        if name in _LISTS:
            return list(map(_LISTS[name], completions))
        if name == "environments" and context.has_environments:
            return [completion.environment for completion in completions]
        if name == "log_metric":
            return lambda name, value: context.metrics.setdefault(name, []).append(float(value))
        if name == "log_extra":
            return lambda column, values: extras.setdefault(column, []).extend(values)
        if name == "trainer_state":
            from transformers import TrainerState

            state = TrainerState(epoch=context.epoch, global_step=context.step, max_steps=context.total_steps)
            state.is_world_process_zero = context.world.is_main
            return state
        return [completion.columns.get(name) for completion in completions]

    def _begin(self, completions: Sequence[Trajectory], extras: Extras) -> Pending[Any]:
        """An async function starts now. Any other runs when its result is asked for, on the thread that asks."""
        first = [self._argument(name, completions, extras) for name in ("prompts", "completions") if self.positional]
        named = {name: self._argument(name, completions, extras) for name in self.names}
        call: Callable[[], Any] = partial(self.function, *first, **named)
        return in_background(call) if self.is_async else partial(result_of, call)

    def _finish(self, pending: Pending[Any], completions: Sequence[Trajectory], extras: Extras) -> list[float | None]:
        rewards = self.wait_for(pending, completions)
        for column, values in extras.items():
            if len(values) == len(completions):
                self.context.extras[column] = values
            else:
                counts = f"{len(values)} values for {len(completions)} completions"
                log.warning("%s gave log_extra %s, so %r is not logged.", self.label, counts, column)
        return rewards

    def culprit(self, completions: Sequence[Trajectory], error: BaseException) -> Trajectory | None:
        return next((item for item in completions if self._fails_alone(item, error)), None)

    def _fails_alone(self, completion: Trajectory, error: BaseException) -> bool:
        try:
            self._begin([completion], {})()
        except (Exception, SystemExit) as again:
            return located(again) == located(error)
        return False


def _is_text(sample: Trajectory) -> bool:
    return isinstance(sample.prompt, str) and not sample.is_multi_turn


def _mismatch(signature: inspect.Signature, positional: int, names: list[str]) -> str | None:
    try:
        signature.bind(*[None] * positional, **dict.fromkeys(names))
    except TypeError as error:
        return str(error)
    return None
