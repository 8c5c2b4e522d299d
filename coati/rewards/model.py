"""A reward that a reward model computes."""

import logging
import math
from collections.abc import Sequence

from jinja2 import TemplateError

from coati.batch import Row
from coati.config.lengths import Limit
from coati.data import Codec, Conversation
from coati.data.tokenizing import Encode, cut_off_sooner, excess, uncut
from coati.distributed.workers import Pending
from coati.errors import UserError, brief
from coati.rewards.base import Reward, Score, conversation_of
from coati.strategies import Handle
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)


class ModelReward(Reward):
    """A reward model. It gets text and images, never the policy's tokens, and encodes them as it did in training.

    A text of more tokens than the `limit` scores NaN, unless the limit says to shorten it.
    """

    def __init__(self, engine: Handle, codec: Codec, limit: Limit) -> None:
        self.engine, self.codec, self.limit = engine, codec, limit
        self.has_warned = False

    def start_scores(self, trajectories: Sequence[Trajectory]) -> Pending[list[Score]]:
        texts = [(conversation_of(trajectory), trajectory.ended) for trajectory in trajectories]
        pending = self._start(texts, self.codec.whole)
        return lambda: list(map(Score, pending()))

    def score(self, conversations: Sequence[Conversation], encode: Encode | None = None) -> list[float]:
        """Score conversations that are no trajectories, as `serve` and `chat` have them."""
        return self._start([(conversation, True) for conversation in conversations], encode or self.codec.whole)()

    def _start(self, texts: Sequence[tuple[Conversation, bool]], encode: Encode) -> Pending[list[float]]:
        """Start the model on conversations, each paired with whether its last reply has ended."""
        with self.engine.world.sync_errors():
            if not self.codec.placeholders.reads_images and any(text.images for text, _ in texts):
                cure = "Take one that was trained from a multimodal model, or another kind of reward"
                raise UserError(f"A dialogue has an image, but the reward model of --rm_path reads only text. {cure}.")
            try:
                encoded = [self._encoded(conversation, ended, encode) for conversation, ended in texts]
            except TemplateError as error:
                problem = f"The chat template of --rm_path refuses a dialogue: {brief(error)}"
                raise UserError(f"{problem}. Change the prompts to suit it.") from None
        if any(self.engine.world.gather(any(is_too_long for _, is_too_long in encoded))) and not self.has_warned:
            fate = "are shortened" if self.limit.cuts else "get no score and are left out"
            log.warning("The reward model reads at most %s tokens, so longer texts %s.", self.limit.tokens, fate)
            self.has_warned = True
        pending = self.engine.start_infer([Row.scored(tokens) for tokens, _ in encoded if tokens is not None])

        def scores() -> list[float]:
            found = iter(pending())
            return [math.nan if tokens is None else next(found).item() for tokens, _ in encoded]

        return scores

    def _encoded(self, conversation: Conversation, ended: bool, encode: Encode) -> tuple[list[int] | None, bool]:
        """Return the tokens to score, or None if there are none, and whether the text was too long."""
        if self.limit.cuts:
            lost, tokens_left = excess(conversation, encode, self.limit.tokens)
            return tokens_left, lost > 0
        tokens = uncut(conversation, encode, self.limit.tokens)
        if tokens is None and not ended:
            # A reply that filled the context is a few tokens too long here. Without a score it would go unpunished.
            tokens = cut_off_sooner(conversation, encode, self.limit.tokens)
        return tokens, tokens is None
