from collections.abc import Sequence

from coati.batch import Row
from coati.data import Codec, Conversation
from coati.data.codec import fit
from coati.rewards.base import Completion, Reward
from coati.strategies import Engine


class ModelReward(Reward):
    """A reward model always gets text, and encodes it as it did in training."""

    def __init__(self, engine: Engine, codec: Codec, max_len: int | None) -> None:
        self.engine = engine
        self.codec = codec
        self.max_len = max_len
        self.shortened = 0

    def __call__(self, completions: Sequence[Completion]) -> list[float]:
        return self.score([completion.source.seen.answered(completion.text) for completion in completions])

    def score(self, conversations: Sequence[Conversation]) -> list[float]:
        rows = []
        for conversation in conversations:
            seen, tokens = fit(conversation, self.codec.whole, self.max_len)
            self.shortened += seen != conversation
            rows.append(Row.scored(tokens))
        return [score.item() for score in self.engine.infer(rows)]
