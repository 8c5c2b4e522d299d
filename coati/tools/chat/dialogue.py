"""A dialogue with one or two models. Each answer is played by the agent loop and the rollout that training uses."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jinja2 import TemplateError

from coati.agents import Player
from coati.agents.context import ContextBuilder
from coati.agents.interaction import Interaction, Limits
from coati.agents.loading import Imported
from coati.agents.tools import Toolbox
from coati.assembly.builders import codec_of, model_reward, reading_limit, spec_of, with_own_tokenizer
from coati.config import ChatConfig
from coati.data import Conversation, EncodedPrompt, Prompt, Turn
from coati.data.conversation import IMAGE
from coati.data.tokenizing import uncut
from coati.distributed.world import World
from coati.errors import UserError, brief, written
from coati.images.image import BadImage, Image
from coati.models import ActorNetwork, Source
from coati.models.lengths import TURN_TOKENS, context_of, within_context
from coati.recipes.builders import open_reward_model, open_source, start_strategy, with_state_dict
from coati.rewards import ModelReward
from coati.rollout import NativeRollout, Rollout, Sampling
from coati.runs.console import console
from coati.seeding import derive
from coati.trajectory import Trajectory

log = logging.getLogger(__name__)

Earlier = tuple[Turn, Sequence[Turn]]  # a message, and the turns that followed it


def chat(config: ChatConfig) -> str:
    """Return the model's reply to `config.input`."""
    if config.input is None or config.compare or config.rm_path:
        raise UserError("chat() returns one reply: give it `input`, and leave `compare` and `rm_path` to `coati chat`.")
    with console(World.alone()), ExitStack() as resources:
        exchange = Dialogue(config, resources).say(config.input)
        exchange.warn_if_cut_off()
        return exchange.replies[0]


class Unsaid(UserError):
    """A message that the model cannot read whole, or an image that cannot go with one. The dialogue can go on."""


class Exchange(NamedTuple):
    """A message, and what each model answered."""

    message: str
    replies: list[str]  # one for each model
    scores: list[float]  # one for each model, if there is a reward model
    turns: Sequence[Sequence[Turn]] = ()  # for each model, its calls, their results and its reply
    was_cut_off: bool = False  # a reply met its limit before it ended
    images: Sequence[Image] = ()  # those that went with the message

    def warn_if_cut_off(self) -> None:
        if self.was_cut_off:
            log.warning("The reply was cut off: it reached --max_new_tokens, or the end of the model's context.")


class Dialogue:
    """One or two models hear the same messages, and each remembers its own replies."""

    def __init__(self, config: ChatConfig, resources: ExitStack | None = None) -> None:
        """What the tools start ends with `resources`."""
        self.config = config
        self.exchanges: list[Exchange] = []
        self.attempts = 0
        self.first_images = [_image(path, "--image") for path in config.image]
        self.images = list(self.first_images)  # they go with the next message
        strategy = start_strategy(config, World.alone())
        # All that can be checked comes before the first weights are read.
        imported: Imported = {}
        resources = resources or ExitStack()
        self.speakers = [_Speaker(config, source, resources, imported) for source in _sources(config)]
        for speaker in self.speakers:
            speaker.fit([], _question(config.input or "?", self.images))
        scorer = open_reward_model(config, config.rm_path, base=config.rm_pretrain) if config.rm_path else None
        specs = (spec_of(ActorNetwork, speaker.source) for speaker in self.speakers)
        self.rollouts = [NativeRollout(strategy.prepare(spec)) for spec in specs]
        self.reward: ModelReward | None = None
        if scorer is not None:
            limit = reading_limit(config.rm_path, scorer, None, "--rm_path")
            self.reward = model_reward(strategy, scorer, config.rm_label, limit)

    def attach(self, path: str) -> None:
        """Have an image go with the next message."""
        try:
            image = _image(os.path.expanduser(path), "/image")
            for speaker in self.speakers:
                speaker.codec.placeholders.require([image])
        except UserError as error:
            raise Unsaid(written(error)) from None
        self.images.append(image)

    def start_afresh(self) -> None:
        self.exchanges, self.images = [], list(self.first_images)

    def take_back(self) -> str:
        """Forget the last exchange, and give its message, which has its images again."""
        exchange = self.exchanges.pop()
        self.images = list(exchange.images)
        return exchange.message

    def say(self, message: str, show: Callable[[int, str], None] | None = None) -> Exchange:
        """Have each model answer. `show` gets a model's number and its reply so far.

        An exchange that is interrupted is not remembered.
        """
        seed = derive(self.config.seed, "chat", *[self.attempts] * (self.attempts > 0))  # the first as with --input
        self.attempts += 1
        answers, question = [], _question(message, self.images)
        for number, (speaker, rollout) in enumerate(zip(self.speakers, self.rollouts, strict=True)):
            earlier = [(_question(past.message, past.images), past.turns[number]) for past in self.exchanges]
            answers.append(speaker.answer(rollout, earlier, question, seed, show and partial(show, number)))
        replies = [answer.text for answer in answers]
        prompts = [answer.source.seen for answer in answers]
        turns = [list(map(Turn.of, answer.messages)) for answer in answers]
        dialogues = [prompt.with_turns(*prompt.turns, *new) for prompt, new in zip(prompts, turns, strict=True)]
        scores = self.reward.score(dialogues) if self.reward else []
        was_cut_off = not all(answer.ended for answer in answers)
        self.exchanges.append(Exchange(message, replies, scores, turns, was_cut_off, self.images))
        self.images = []
        return self.exchanges[-1]


def _image(path: str | Path, flag: str) -> Image:
    try:
        return Image.of(Path(path), f"{flag} {path}")
    except BadImage as error:
        raise UserError(f"{flag} {path}: {written(error)}") from None


def _question(message: str, images: Sequence[Image]) -> Turn:
    """The images stand before the text."""
    return Turn("user", IMAGE * len(images) + message, images=tuple(images))


def _sources(config: ChatConfig) -> list[Source]:
    first = open_source(config, config.pretrain, "--pretrain")
    first = first.expect_family(config.model, "--model").as_language_model()
    first = with_state_dict(config, first, config.model_path, "--model_path")
    if config.compare is None:
        return [first]
    return [first, open_source(config, config.compare, "--compare").as_language_model()]


class _Speaker:
    """One model's side of a dialogue: its template, its tools and its limits."""

    def __init__(self, config: ChatConfig, source: Source, resources: ExitStack, imported: Imported) -> None:
        source = with_own_tokenizer(source)
        self.config, self.source, self.codec = config, source, codec_of(source, config)
        self.codec.choose_template(config.template, [])
        least = within_context((config.max_new_tokens or 1) + 1, "--max_new_tokens, with room for a prompt,", source)
        self.context = max(context_of(source), least)
        self.toolbox = Toolbox((), {})
        if config.is_multi_turn:  # the player loads the tools and fits the template to them
            self.toolbox = Player(config, self.codec, self.context, resources, imported).toolbox(None)
        self.builder = ContextBuilder(self.codec)
        self.limits = Limits(config.max_new_tokens or TURN_TOKENS, self.context, config.max_turns)
        self.sampling = Sampling.of(config, self.codec, self.limits.max_new_tokens, self.context)
        self.has_forgotten = False

    def answer(
        self, rollout: Rollout, earlier: list[Earlier], message: Turn, seed: int, show: Callable[[str], None] | None
    ) -> Trajectory:
        seen, prompt, has_forgotten = self.fit(earlier, message)
        if has_forgotten and not self.has_forgotten:
            warning = "The dialogue lost its oldest exchanges, to fit the model's context of %s tokens."
            log.warning(warning, self.context)
        self.has_forgotten = has_forgotten
        has_tools = self.config.is_multi_turn
        source = EncodedPrompt(Prompt(seen, message.text, {}), seen, prompt)
        trajectory = Trajectory(source, [], "", is_multi_turn=has_tools)
        interaction = Interaction(trajectory, seed, self.builder, self.limits, self.toolbox, game=None)
        request = interaction.begin("")
        if not has_tools:  # a lone reply is drawn with the exchange's own seed
            request = replace(request, seed=seed)

        def watch(_: int, tokens: list[int]) -> None:
            if show and not has_tools:  # a turn may prove to be a call, which does not belong on stdout
                # A character may take several tokens, and reads as U+FFFD until it has them all.
                show(self.codec.reader.read(prompt, tokens).text.rstrip("\ufffd"))

        rollout.interact([request], self.sampling, lambda _, reply: interaction.respond(reply), watch)
        if has_tools:
            _log_calls(trajectory)
        return trajectory

    def _conversation(self, earlier: list[Earlier], message: Turn) -> Conversation:
        turns = [Turn("system", self.config.system)] if self.config.system else []
        for said, answers in [*earlier, (message, ())]:
            new_line = bool(turns) and not self.codec.tokenizer.chat_template  # nothing else would part the turns
            turns += [said._replace(content="\n" * new_line + said.content), *answers]
        return Conversation(tuple(turns), "plain", self.toolbox.schemas)

    def fit(self, earlier: list[Earlier], message: Turn) -> tuple[Conversation, list[int], bool]:
        """Leave out the oldest exchanges until a reply has room. The system prompt and the message are never cut.

        Return the conversation, its tokens, and whether anything was left out.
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
        cure = "Shorten it, or lower --max_image_pixels" if message.images else "Shorten it"
        raise Unsaid(f"{what} does not fit in the model's context of {self.context} tokens. {cure}.")


def _log_calls(trajectory: Trajectory) -> None:
    """Log the calls and their results. Last calls without results are removed, since many templates refuse them."""
    for turn in map(Turn.of, trajectory.messages[:-1]):
        for function in (call["function"] for call in turn.tool_calls):
            log.info("Call: %s(%.500s)", function["name"], json.dumps(function["arguments"], ensure_ascii=False))
        if turn.role != "assistant":
            log.info("Result: %.500s", " ".join(str(part.get("text") or part["image"]) for part in turn.parts))
    if trajectory.messages and trajectory.messages[-1].pop("tool_calls", None):
        log.warning("The model was still calling tools when it met its limit: %s.", trajectory.cut_off)
        trajectory.text = trajectory.answer
