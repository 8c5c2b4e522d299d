"""Score rows with a reward model."""

import logging

from jinja2 import TemplateError

from coati.config import ScoreConfig
from coati.data import Conversation, Record, as_answer, as_pair, is_pair, read_records
from coati.distributed import World
from coati.errors import brief
from coati.recipes.console import console
from coati.recipes.parts import (
    model_reward,
    open_reward_model,
    start_strategy,
    trained_max_len,
    within_context,
)
from coati.rewards import ModelReward

log = logging.getLogger(__name__)


def score(config: ScoreConfig) -> list[dict[str, float]]:
    """For each row its `score`, or its `chosen_score` and `rejected_score`."""
    world = World.join()
    with console(world):
        with world.together():
            strategy = start_strategy(config, world)
            records = read_records(config.dataset, "--dataset", config.subset, held_out=True)
            source = open_reward_model(config, config.rm_path, base=config.rm_pretrain)
            max_len = config.max_len and within_context(config.max_len, "--max_len", source)
            rows = [_texts(record) for record in records]
        reward = model_reward(strategy, source, config.rm_label, max_len or trained_max_len(config.rm_path, source))
        with world.together():
            for record, row in zip(records, rows, strict=True):
                _check_template(record, row, reward)
        results, size = [], config.batch_size * world.size
        for start in range(0, len(rows), size):
            texts = [text for row in rows[start : start + size] for text in row.values()]
            parts = world.gather(reward.score(texts[world.rank :: world.size]))
            scores = (parts[index % world.size][index // world.size] for index in range(len(texts)))
            results += [{key: next(scores) for key in row} for row in rows[start : start + size]]
        if reward.shortened:
            log.warning("%d texts were shortened.", reward.shortened)
        return results


def _texts(record: Record) -> dict[str, Conversation]:
    if is_pair(record):
        return dict(zip(("chosen_score", "rejected_score"), as_pair(record), strict=True))
    return {"score": as_answer(record)}


def _check_template(record: Record, row: dict[str, Conversation], reward: ModelReward) -> None:
    """Every row must get its line, so one that cannot be scored is an error."""
    try:
        if not all(text.turns and reward.codec.whole(text) for text in row.values()):
            raise record.error("there is no text to score. Fix or remove that row.")
    except TemplateError as error:
        raise record.error(f"the chat template refuses it: {brief(error)}. Fix or remove that row.") from None
