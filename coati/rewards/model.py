import logging
from collections.abc import Callable, Sequence

from jinja2 import TemplateError

from coati.batch import Row
from coati.data import Codec, Conversation
from coati.data.fitting import fit
from coati.distributed.workers import Pending
from coati.errors import UserError, brief
from coati.rewards.base import Reward, conversation_of
from coati.strategies import Handle
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)


class ModelReward(Reward):
    """A reward model always gets text, and encodes it as it did in training."""

    def __init__(self, engine: Handle, codec: Codec, max_len: int | None) -> None:
        self.engine = engine
        self.codec = codec
        self.max_len = max_len
        self.shortened = 0

    def __call__(self, completions: Sequence[Trajectory]) -> list[float]:
        return self.start(completions)()

    def start(self, completions: Sequence[Trajectory]) -> Pending[list[float]]:
        return self._start(list(map(conversation_of, completions)), None)

    def score(
        self, conversations: Sequence[Conversation], encode: Callable[[Conversation], list[int]] | None = None
    ) -> list[float]:
        return self._start(conversations, encode)()

    def _start(
        self, conversations: Sequence[Conversation], encode: Callable[[Conversation], list[int]] | None
    ) -> Pending[list[float]]:
        with self.engine.world.sync_errors():
            try:
                fitted = [fit(conversation, encode or self.codec.whole, self.max_len) for conversation in conversations]
            except TemplateError as error:
                problem = f"The chat template of --rm_path refuses a dialogue: {brief(error)}"
                raise UserError(f"{problem}. Change the prompts to suit it.") from None
        shortened = sum(seen != whole for (seen, _), whole in zip(fitted, conversations, strict=True))
        if (shortened := sum(self.engine.world.gather(shortened))) and not self.shortened:
            log.warning("The reward model reads at most %s tokens, so longer texts are shortened.", self.max_len)
        self.shortened += shortened
        scores = self.engine.start_infer([Row.scored(tokens) for _, tokens in fitted])
        return lambda: [score.item() for score in scores()]
