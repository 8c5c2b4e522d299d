"""Reply to a prompt, or hold a dialogue."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from jinja2 import TemplateError

from coati.agents import Player
from coati.agents.loading import Imported
from coati.config import ChatConfig
from coati.data import Conversation, EncodedPrompt, Prompt, Turn
from coati.data.fitting import uncut
from coati.distributed.world import World
from coati.errors import UserError, brief
from coati.models import ActorNetwork, Source
from coati.models.lengths import TURN_TOKENS, context_of, within_context
from coati.recipes.builders import open_reward_model, open_source, start_strategy, with_state_dict
from coati.rewards import ModelReward
from coati.rollout import NativeRollout, Sampling
from coati.runs.console import console
from coati.seeding import derive
from coati.trainer.builders import codec_of, model_reward, reading_limit, spec_of, with_own_tokenizer

log = logging.getLogger(__name__)

Earlier = tuple[str, Sequence[Turn]]  # a message, and the turns that followed it


def chat(config: ChatConfig) -> str:
    """The model's reply to `config.input`."""
    if config.input is None or config.compare or config.rm_path:
        raise UserError("chat() returns one reply: give it `input`, and leave `compare` and `rm_path` to `coati chat`.")
    with console(World.alone()):
        exchange = Dialogue(config).say(config.input)
        exchange.warn_if_cut_off()
        return exchange.replies[0]


class TooLong(UserError):
    """A message that the model cannot read whole."""


class Exchange(NamedTuple):
    message: str
    replies: list[str]  # one for each model
    scores: list[float]  # likewise, or none
    turns: Sequence[Sequence[Turn]] = ()  # for each model, its calls, their results and its reply
    was_cut_off: bool = False  # a reply met its limit before it ended

    def warn_if_cut_off(self) -> None:
        if self.was_cut_off:
            log.warning("The reply was cut off: it reached --max_new_tokens, or the end of the model's context.")


class _Answer(NamedTuple):
    """One model's part of an exchange."""

    seen: Conversation  # what the model was given
    turns: Sequence[Turn]  # what followed, as a reward model gets it in training
    text: str
    ended: bool


class Dialogue:
    """One or two models hear the same messages, and each remembers its own replies."""

    def __init__(self, config: ChatConfig) -> None:
        self.config = config
        self.exchanges: list[Exchange] = []
        self.attempts = 0
        strategy = start_strategy(config, World.alone())
        # All that can be checked comes before the first weights are read.
        imported: Imported = {}
        self.speakers = [_Speaker(config, source, imported) for source in _sources(config)]
        scorer = open_reward_model(config, config.rm_path, base=config.rm_pretrain) if config.rm_path else None
        self.rollouts = [
            NativeRollout(strategy.prepare(spec_of(ActorNetwork, speaker.source))) for speaker in self.speakers
        ]
        self.reward: ModelReward | None = None
        if scorer is not None:
            limit = reading_limit(config.rm_path, scorer, None, "--rm_path")
            self.reward = model_reward(strategy, scorer, config.rm_label, limit)

    def say(self, message: str, show: Callable[[int, str], None] | None = None) -> Exchange:
        """`show` gets a model's number and its reply so far. An exchange that is interrupted is not remembered."""
        seed = derive(self.config.seed, "chat", *[self.attempts] * (self.attempts > 0))  # the first as with --input
        self.attempts += 1
        answers = []
        for number, (speaker, rollout) in enumerate(zip(self.speakers, self.rollouts, strict=True)):
            earlier = [(each.message, each.turns[number]) for each in self.exchanges]
            answers.append(speaker.answer(rollout, earlier, message, seed, show and partial(show, number)))
        dialogues = [answer.seen.with_turns(*answer.seen.turns, *answer.turns) for answer in answers]
        scores = self.reward.score(dialogues) if self.reward else []
        replies, turns = [answer.text for answer in answers], [answer.turns for answer in answers]
        self.exchanges.append(Exchange(message, replies, scores, turns, not all(answer.ended for answer in answers)))
        return self.exchanges[-1]


def _sources(config: ChatConfig) -> list[Source]:
    first = open_source(config, config.pretrain, "--pretrain")
    first = first.expect_family(config.model, "--model").as_language_model()
    first = with_state_dict(config, first, config.model_path, "--model_path")
    if config.compare is None:
        return [first]
    second = open_source(config, config.compare, "--compare")
    return [first, second.as_language_model()]


class _Speaker:
    """A model's template, context and sampling."""

    def __init__(self, config: ChatConfig, source: Source, imported: Imported) -> None:
        source = with_own_tokenizer(source)
        self.config, self.source, self.codec = config, source, codec_of(source, config)
        self.codec.choose_template(config.template, [])
        least = within_context((config.max_new_tokens or 1) + 1, "--max_new_tokens, with room for a prompt,", source)
        self.context = max(context_of(source), least)
        self.player = None
        if config.is_multi_turn:  # it has no environments to close
            self.player = Player(config, self.codec, self.context, ExitStack(), imported)
        self.sampling = Sampling.of(config, self.codec, config.max_new_tokens or TURN_TOKENS, self.context)
        self.has_forgotten = False
        self._fit([], config.input or "?")

    def answer(
        self,
        rollout: NativeRollout,
        earlier: list[Earlier],
        message: str,
        seed: int,
        show: Callable[[str], None] | None,
    ) -> _Answer:
        seen, prompt, has_forgotten = self._fit(earlier, message)
        if has_forgotten and not self.has_forgotten:
            log.warning(
                "The dialogue lost its oldest exchanges, to fit the model's context of %s tokens.", self.context
            )
        self.has_forgotten = has_forgotten
        if self.player:
            return self._with_tools(self.player, rollout, EncodedPrompt(Prompt(seen, message, {}), seen, prompt), seed)
        read = partial(self.codec.reader.read, prompt)
        if show is None:
            [reply] = rollout.generate([prompt], [seed], self.sampling)
        else:  # a character may take several tokens, and reads as U+FFFD until it has them all
            reply = rollout.stream(prompt, seed, self.sampling, lambda tokens: show(read(tokens).text.rstrip("\ufffd")))
        reading = read(reply.tokens)
        return _Answer(seen, [Turn.of(reading.unsplit_message)], reading.text, reply.ended)

    def _with_tools(self, player: Player, rollout: NativeRollout, prompt: EncodedPrompt, seed: int) -> _Answer:
        [trajectory] = player.play(rollout, self.sampling, {0: prompt}, seed)
        turns = [Turn.of(message) for message in trajectory.messages]
        for turn in turns[:-1]:
            for function in (call["function"] for call in turn.tool_calls):
                log.info("Call: %s(%.500s)", function["name"], json.dumps(function["arguments"], ensure_ascii=False))
            if turn.role != "assistant":
                log.info("Result: %.500s", turn.content)
        is_calling = bool(turns and turns[-1].tool_calls)
        if is_calling:  # the calls have no results, which many templates would refuse later in the dialogue
            log.warning("The model was still calling tools when it met its limit: %s.", trajectory.cut_off)
            turns[-1] = turns[-1]._replace(extra={})
        return _Answer(prompt.seen, turns, trajectory.answer if is_calling else trajectory.text, trajectory.ended)

    def _conversation(self, earlier: list[Earlier], message: str) -> Conversation:
        turns = [Turn("system", self.config.system)] if self.config.system else []
        for said, answers in [*earlier, (message, ())]:
            new_line = bool(turns) and not self.codec.tokenizer.chat_template  # nothing else would part the turns
            turns += [Turn("user", "\n" * new_line + said), *answers]
        return Conversation(tuple(turns), "plain", self.player.schemas[""] if self.player else ())

    def _fit(self, earlier: list[Earlier], message: str) -> tuple[Conversation, list[int], bool]:
        """What the model is given, its tokens, and whether exchanges had to go so that a reply has room.

        The system prompt and the message are never cut.
        """
        room = self.context - (self.config.max_new_tokens or min(TURN_TOKENS, self.context // 4))
        for forgotten in range(len(earlier) + 1):
            asked, is_last = self._conversation(earlier[forgotten:], message), forgotten == len(earlier)
            try:
                prompt = uncut(asked, self.codec.prompt, self.context - 1 if is_last else room)
            except TemplateError as error:
                problem = f"The chat template of {self.source.label} refuses this: {brief(error)}"
                cure = "Leave out --system" if self.config.system else "Try --template none"
                raise UserError(f"{problem}. {cure}.") from None
            if prompt:
                return asked, prompt, forgotten > 0
        what = "--input" if self.config.input else "The message"
        raise TooLong(f"{what} does not fit in the model's context of {self.context} tokens. Shorten it.")
