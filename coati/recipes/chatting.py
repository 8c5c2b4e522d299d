"""Reply to a prompt."""

import logging

from coati.config import ChatConfig
from coati.data import Conversation, Turn
from coati.data.codec import fit
from coati.distributed import World
from coati.errors import UserError
from coati.models import Actor, Source
from coati.recipes.console import console
from coati.recipes.parts import (
    codec_of,
    spec_of,
    start_strategy,
    with_state_dict,
    within_context,
)
from coati.rollout import NativeRollout, Sampling
from coati.seeding import derive

log = logging.getLogger(__name__)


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
