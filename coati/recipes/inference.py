"""Use a trained model: score rows, or reply to a prompt."""

import logging

from jinja2 import TemplateError

from coati.config import ChatConfig, ScoreConfig
from coati.data import Conversation, Record, Turn, as_answer, as_pair, is_pair, read_records
from coati.data.codec import fit
from coati.distributed import World
from coati.errors import UserError, brief
from coati.models import Actor, Source
from coati.recipes.console import console
from coati.recipes.parts import (
    codec_of,
    model_reward,
    open_reward_model,
    spec_of,
    start_strategy,
    trained_max_len,
    with_state_dict,
    within_context,
)
from coati.rewards import ModelReward
from coati.rollout import NativeRollout, Sampling
from coati.seeding import derive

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


def chat(config: ChatConfig) -> str:
    """The model's reply to `config.input`."""
    world = World.alone()
    with console(world):
        strategy = start_strategy(config, world)
        source = Source.open(config.pretrain, "--pretrain", trust_remote_code=config.trust_remote_code)
        source = source.expect_family(config.model, "--model").as_language_model()
        source = with_state_dict(config, source, config.model_path, "--model_path")
        codec = codec_of(source)
        codec.choose_template(config.template, [])
        new_tokens = config.max_new_tokens or min(128, (source.context or 256) // 2)
        within_context(new_tokens + 1, "--max_new_tokens, with room for a prompt,", source)
        room = source.context and source.context - new_tokens
        asked = Conversation((Turn("user", config.input),), "plain")
        seen, prompt = fit(asked, codec.prompt, room)
        if not seen.turns[0].content or not prompt:
            raise UserError("--max_new_tokens leaves no room for --input in the model's context. Lower it.")
        if seen != asked:
            log.warning("--input lost its oldest text, to fit the model's context of %s tokens.", source.context)
        sampling = Sampling(new_tokens, codec.stop_tokens, config.temperature, config.top_k, config.top_p)
        rollout = NativeRollout(strategy.prepare(spec_of(Actor, source)))
        [reply] = rollout.generate([prompt], [derive(config.seed, "chat")], sampling)
        return codec.reply_text(prompt, reply.tokens)
