"""Which prompts each episode gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from coati.assembly.settings import Episodes
from coati.config.tasks import naming_task
from coati.data import EncodedPrompt
from coati.data.streams import PromptStream
from coati.distributed.world import World
from coati.errors import UserError
from coati.sampling.task import Draw, Task, TaskPrompt
from coati.seeding import cycled, derive

# The passes that a prompt sits out, on average, after a tied group. Each further tie in a row multiplies them.
FIRST_REST = 16  # if none of its groups has been untied
SHORT_REST = 1  # if its last group was untied, so that this tie may be chance
REST_GROWTH, LONGEST_REST = 4, 256

State = Mapping[str, Any]


class Shares:
    """How many of each episode's groups go to each task.

    A task gets its exact share, rounded up or down. The places that rounding leaves go to those that are furthest
    behind, so that even a task with less than one group in an episode gets its share over several.
    """

    def __init__(self, weights: Sequence[float], groups: int) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self.quotas, self.groups = [groups * weight / sum(exact) for weight in exact], groups
        self._totals = [[0] * len(weights)]  # after 0, 1, 2, ... episodes

    def after(self, episodes: int) -> list[int]:
        """The groups that each task has had in so many episodes."""
        while len(self._totals) <= episodes:
            totals = [total + math.floor(quota) for total, quota in zip(self._totals[-1], self.quotas, strict=True)]
            rounded = [task for task, quota in enumerate(self.quotas) if quota.denominator > 1]
            rounded.sort(key=lambda task: totals[task] - len(self._totals) * self.quotas[task])
            for task in rounded[: len(self._totals) * self.groups - sum(totals)]:
                totals[task] += 1
            self._totals.append(totals)
        return self._totals[episodes]


class FileOrder:
    """One task's prompts as an endless sequence, which goes through them in the order of their rows.

    A *place* is an index into that sequence.
    """

    def __init__(self, prompts: Sequence[EncodedPrompt], seed: int) -> None:
        self.prompts, self.seed = prompts, seed

    @property
    def size(self) -> float:
        """How many prompts one pass has."""
        return len(self.prompts)

    def at(self, place: int) -> EncodedPrompt:
        return self.prompts[self.index_at(place)]

    def index_at(self, place: int) -> int:
        return place % len(self.prompts)

    def note(self, place: int, is_tied: bool) -> None:
        """Learn how the group of a place turned out."""

    def forget(self, places: int) -> None:
        """The first so many places will not be asked for again."""

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass


class ShuffledOrder(FileOrder):
    """The prompts are shuffled anew for each pass."""

    def index_at(self, place: int) -> int:
        return cycled(len(self.prompts), place, 1, self.seed, "prompts")[0]


class AdaptiveOrder(ShuffledOrder):
    """The shuffled order, in which a prompt sits out some passes after a tied group, and more after the next."""

    def __init__(self, prompts: Sequence[EncodedPrompt], seed: int) -> None:
        super().__init__(prompts, seed)
        self.walked = 0  # places of the shuffled order
        self.chosen: dict[int, int] = {}  # the prompts of recent places, so that later results cannot change a draw
        self.resting: dict[int, tuple[int, int]] = {}  # for each tried prompt, its mean rest and that rest's last pass

    def index_at(self, place: int) -> int:
        while place not in self.chosen:
            index, this_pass = super().index_at(self.walked), self.walked // len(self.prompts)
            self.walked += 1
            if index not in self.resting or this_pass > self.resting[index][1]:
                self.chosen[place] = index
        return self.chosen[place]

    def note(self, place: int, is_tied: bool) -> None:
        index = self.chosen[place]
        if not is_tied:
            self.resting[index] = 0, -1
            return
        rest = FIRST_REST
        if index in self.resting:
            rest = min(self.resting[index][0] * REST_GROWTH, LONGEST_REST) or SHORT_REST
        passes = derive(self.seed, "rest", place) % (2 * rest)  # or all would return at once, and fill whole episodes
        self.resting[index] = rest, (self.walked - 1) // len(self.prompts) + passes

    def forget(self, places: int) -> None:
        self.chosen = {place: index for place, index in self.chosen.items() if place >= places}

    def state(self) -> State:
        return {"walked": self.walked, "chosen": list(self.chosen.items()), "resting": list(self.resting.items())}

    def restore(self, state: State) -> None:
        self.walked, self.chosen, self.resting = state["walked"], dict(state["chosen"]), dict(state["resting"])


class StreamOrder(FileOrder):
    """A stream's own order. Once the stream has ended, its prompts come again."""

    def __init__(self, stream: PromptStream) -> None:
        self.stream = stream

    @property
    def size(self) -> float:
        return self.stream.count if self.stream.has_ended else math.inf

    def at(self, place: int) -> EncodedPrompt:
        self.stream.read_to(place + 1)
        return self.stream.prompt(place % self.stream.count)

    def state(self) -> State:
        return self.stream.state()

    def restore(self, state: State) -> None:
        self.stream.restore(state)


ORDERS = {"shuffled": ShuffledOrder, "file": FileOrder, "adaptive": AdaptiveOrder}


@dataclass(frozen=True)
class OrderedDraw(Draw):
    """A draw that knows each group's task, and its place in that task's order."""

    places: Sequence[tuple[Task, int]] = ()


class PromptOrder:
    """The prompts of all tasks, episode by episode. Episodes count from 1, and all ranks draw together."""

    def __init__(
        self,
        tasks: Sequence[Task],
        episodes: Episodes,
        seed: int,
        max_epochs: int | None = None,
        world: World | None = None,
    ) -> None:
        self.tasks, self.group_size, self.seed, self.max_epochs = tasks, episodes.group_size, seed, max_epochs
        self.world = world or World.alone()
        self.shares = Shares([task.weight for task in tasks], episodes.samples // episodes.group_size)
        self.replaced = dict.fromkeys(tasks, 0)  # the prompts that dynamic sampling took besides the episodes' own
        self.streams = {task: task.data.stream for task in tasks if task.data.stream and task.weight}
        self.orders = {task: ORDERS[task.data.order](task.data.prompts, seed) for task in tasks}
        self.orders |= {task: StreamOrder(stream) for task, stream in self.streams.items()}

    def draw(self, episode: int) -> OrderedDraw:
        """The episode's prompts, task by task. Asking again gives the same, until two later episodes are drawn."""
        for task, count in self._taken(max(episode - 2, 0)).items():
            self.orders[task].forget(count)
        before, after = self._taken(episode - 1), self._taken(episode)
        places = [(task, place) for task in self.tasks for place in range(before[task], after[task])]
        return self._draw(episode, places, self.seed_of(episode))

    def replacements(self, episode: int, tasks: Sequence[Task], seed: int) -> OrderedDraw:
        """The next prompt of each of these tasks, which may repeat. Later episodes skip those prompts."""
        places = []
        for task in tasks:
            places.append((task, self._taken(episode)[task]))
            self.replaced[task] += 1
        return self._draw(episode, places, seed)

    def note(self, draw: OrderedDraw, ties: Sequence[bool]) -> None:
        """Tell the adaptive orders which of a draw's groups were tied."""
        for (task, place), is_tied in zip(draw.places, ties, strict=False):
            self.orders[task].note(place, is_tied)

    def seed_of(self, episode: int) -> int:
        return derive(self.seed, "episode", episode)

    def episodes_needed(self) -> int | None:
        """How many episodes --max_epochs takes, if that is known. The last one is filled up from the next pass."""
        if self.streams or not (self.max_epochs and self._prompt_count):
            return None
        return math.ceil(self.max_epochs * self._prompt_count / self.shares.groups)

    def passes_after(self, episodes: int) -> float:
        """The prompts that have been drawn by then, over all that there are. It is 0 until all streams have ended."""
        return sum(self._taken(episodes).values()) / self._prompt_count

    def is_used_up_after(self, episodes: int) -> bool:
        """Whether --max_epochs ends the run sooner than was planned, because of replacements or a stream's end."""
        is_unplanned = any(self.replaced.values()) or bool(self.streams)
        return is_unplanned and self.passes_after(episodes) >= (self.max_epochs or math.inf)

    def state(self) -> list[dict[str, Any]]:
        """What a checkpoint needs of each task, as JSON."""
        return [{"replaced": self.replaced[task], **order.state()} for task, order in self.orders.items()]

    def restore(self, state: Sequence[State]) -> None:
        with self.world.sync_errors():
            for task, saved in zip(self.tasks, state, strict=True):
                self.replaced[task] = saved["replaced"]
                with naming_task(task.name):
                    self.orders[task].restore(saved)

    @property
    def _prompt_count(self) -> float:
        return sum(order.size for task, order in self.orders.items() if task.weight)

    def _taken(self, episodes: int) -> dict[Task, int]:
        planned = zip(self.tasks, self.shares.after(episodes), strict=True)
        return {task: count + self.replaced[task] for task, count in planned}

    def _draw(self, episode: int, places: Sequence[tuple[Task, int]], seed: int) -> OrderedDraw:
        self._read_streams(episode)
        prompts = [TaskPrompt(task, self.orders[task].at(place)) for task, place in places]
        return OrderedDraw(Draw.of(prompts, seed, self.group_size).prompts, seed, self.group_size, places)

    def _read_streams(self, episode: int) -> None:
        """Read as far as this episode needs. --max_epochs must also know whether another prompt follows."""
        for task, stream in self.streams.items():
            with self.world.sync_errors(), naming_task(task.name):
                stream.read_to(self._taken(episode)[task] + bool(self.max_epochs))
            states = self.world.gather(stream.state())
            with self.world.sync_errors(), naming_task(task.name):
                if any(state != states[0] for state in states):
                    problem = "--prompt_dataset gives the ranks different prompts, but coati shares them out itself"
                    raise UserError(f"{problem}. Give each rank the whole stream, with the same seed.")
