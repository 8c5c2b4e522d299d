"""Prompts with images on every route of decoding, against plain transformers with each family's own processor."""

from functools import cache, partial

import pytest
import torch

from coati.assembly.builders import spec_of
from coati.distributed.world import World
from coati.images import Image, image_spans
from coati.models import ActorNetwork, Source, Tuning, features
from coati.rollout import NativeRollout, Request, Sampling, native, token_attention
from coati.rollout.remote import NativeGenerator, RemoteRollout
from coati.rollout.scheduler import Scheduler
from coati.strategies import StrategyOptions, create_strategy
from coati.strategies.spec import OptimizerConfig
from tests.rollout.test_decoding import passes_of, tokens_of, warm
from tests.rollout.test_graph import recordings, with_graphs  # noqa: F401
from tests.rollout.test_joining import finish
from tests.rollout.test_remote import Thread
from tests.support.forks import on_ranks
from tests.support.models import never_drawn
from tests.support.runs import engine_of
from tests.support.vision import SEEING, build, picture, plain_inputs, plain_model, plain_processor, row_tokens

PICTURES = [picture(0), picture(1), picture(2, 17, 45), picture(3, 9, 9)]
# A text with @ for each image, and its pictures. In LLaVA, the last ones end in a part of the image itself.
PROMPTS = [
    ("Please tell me, what is in @ and how can I reset my password?", [0]),
    ("Please tell me, what is in @ and how can I reset my password?", [1]),
    ("There is no image here.", []),
    ("@ @ or @\nwhich?", [2, 3, 2]),
    ("Look: @", [3]),
    ("Look: @", [3]),
]
GREEDY, WARM = Sampling(8, frozenset(), temperature=0), Sampling(8, frozenset())
UNUSUAL = ["qwen3_5", "gemma3", "llava"]  # recurrent with positions in three dimensions; two-way; no closing token


class Family:
    """A tiny model, in coati and in plain transformers."""

    def __init__(self, name, folder):
        self.folder = build(name, folder)
        self.source = Source.open(folder, "--pretrain")
        self.model, self.processor = plain_model(folder), plain_processor(folder)
        self.marker = "<|vision_start|><|image_pad|><|vision_end|>" if "qwen" in name else self.source.processor.marker
        self.prompts = [self.tokens(text, numbers) for text, numbers in PROMPTS]

    def tokens(self, text, numbers):
        images = [Image.of(PICTURES[number]) for number in numbers]
        return row_tokens(self.source, text.replace("@", self.marker), images)

    def rollout(self, route="fast", **options):
        engine = engine_of(ActorNetwork, self.folder, **options)
        if route != "fast":
            engine.module._use("sdpa")
        rollout = warm(engine)
        assert not rollout.needs_generate
        rollout.needs_generate = route == "generate"
        return rollout

    def greedy_reply(self, text, numbers):
        inputs = plain_inputs(self.processor, text.replace("@", self.marker), [PICTURES[number] for number in numbers])
        options = {"max_new_tokens": 8, "eos_token_id": None, "suppress_tokens": never_drawn(self.model)}
        return self.model.generate(**inputs, **options, do_sample=False)[0, -8:].tolist()

    @torch.no_grad()
    def assert_exact(self, prompts, replies):
        """Each reply has the log-probs that one plain forward pass gives it."""
        for prompt, reply in zip(prompts, replies, strict=True):
            pictures = [image.open() for image, _ in image_spans(prompt)]
            inputs = plain_inputs(self.processor, "a" + self.processor.image_token * len(pictures), pictures)
            tokens = inputs["input_ids"] = torch.tensor([prompt + reply.tokens])
            inputs["attention_mask"] = torch.ones_like(tokens)
            for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
                inputs[name] = (tokens == self.model.config.image_token_id).long()
            logits = self.model(**inputs).logits[0, len(prompt) - 1 : -1]
            logits[:, never_drawn(self.model)] = -torch.inf
            wanted = logits.log_softmax(1)[range(len(logits)), reply.tokens]
            assert reply.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def family_of(tmp_path_factory):
    return cache(lambda name: Family(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", SEEING)
def test_the_greedy_reply_is_that_of_generate_alone_and_beside_other_rows(family_of, name):
    family = family_of(name)
    wanted = [family.greedy_reply(*prompt) for prompt in PROMPTS]
    for route in ("fast", "plain", "generate"):
        rollout = family.rollout(route, budget=200 if route == "generate" else 80)
        replies = rollout.generate(family.prompts, range(6), GREEDY)
        assert tokens_of(replies) == wanted, route
        family.assert_exact(family.prompts, replies)
        assert abs(replies[0].log_probs[0] - replies[1].log_probs[0]) > 1e-3, "one text, and two images"
        assert tokens_of(rollout.generate(family.prompts[3:4], [0], GREEDY)) == wanted[3:4], route


@pytest.mark.parametrize("route", ["fast", "plain"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_later_turns_bring_images_and_keep_only_the_cache_that_still_holds(family_of, name, route, monkeypatch):
    monkeypatch.setattr(token_attention, "MOST_QUERIES", 3)  # so that attention's parts end inside images
    family, prompts, replies = family_of(name), [], []
    rollout, (first, other, *_) = family.rollout(route), family.prompts
    passes, screenshot = passes_of(rollout.engine), family.tokens("Now: @", [2])

    def loop(decoder):
        def turn(prompt):
            decoder.add(0, Request(prompt, len(prompts), 8))
            prompts.append(prompt)
            replies.append(finish(decoder)[0])
            return prompt + replies[-1].tokens

        history = turn(first)
        passes.clear()
        history = turn(history + screenshot)
        assert route == "plain" or passes[0][1] <= len(screenshot) + 1, "the earlier turn is not read again"
        turn(prompts[-1])
        turn(other + history[len(first) :])  # the same text, but another first image

    rollout.decode(WARM, loop)
    family.assert_exact(prompts, replies)


@pytest.mark.parametrize("name", UNUSUAL)
def test_late_rows_share_a_running_prompt_only_if_its_images_are_theirs(family_of, name):
    family, replies = family_of(name), {}
    (first, other, *_, last), [(_, span)] = family.prompts, image_spans(family.prompts[-1])
    prompts = [first, last[: span.stop], first, other, last[: span.stop]]  # only a prefill can read an image's token

    def loop(decoder):
        for number, prompt in enumerate(prompts):
            decoder.add(number, Request(prompt, number, 12))
            replies.update(decoder.step())
        replies.update(finish(decoder))

    family.rollout().decode(WARM, loop)
    family.assert_exact(prompts, [replies[number] for number in range(5)])


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_rows_that_lose_their_cache_read_their_images_again(family_of, name, monkeypatch):
    family, preempted, preempt = family_of(name), [], Scheduler._preempt
    rollout, prompts = family.rollout(), family.prompts[:2] * 2
    monkeypatch.setattr(Scheduler, "_preempt", lambda scheduler: preempted.append(1) or preempt(scheduler))
    monkeypatch.setattr(native, "CPU_CACHE_BYTES", 9 * rollout.cache.place_bytes)
    family.assert_exact(prompts, rollout.generate(prompts, range(4), Sampling(70, frozenset())))
    assert preempted


@pytest.mark.parametrize("name", ["qwen3_5", "qwen2_5_vl"])
def test_a_recorded_step_knows_each_rows_positions(family_of, name, recordings):  # noqa: F811
    family = family_of(name)
    rollout = with_graphs(engine_of(ActorNetwork, family.folder))
    family.assert_exact(family.prompts, rollout.generate(family.prompts, range(6), WARM))
    assert rollout.graphs.enabled and recordings


@pytest.mark.parametrize("train_vision", [False, True])
def test_an_image_is_encoded_once_however_many_rows_and_passes_read_it(tmp_path, monkeypatch, train_vision):
    family, calls, encode = Family("idefics3", tmp_path), [], features.encode
    rollout = warm(engine_of(ActorNetwork, family.folder, Tuning(train_vision=train_vision)))
    prompts = [family.tokens(f"@ Is it {word}?", [number]) for number in (0, 1) for word in ("red", "big")] * 4
    monkeypatch.setattr(features, "_shared", {})
    monkeypatch.setattr(features, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    monkeypatch.setattr(NativeRollout, "_most_rows", lambda *_: 3)
    rollout.generate(prompts, range(16), WARM)
    assert len(calls) == 2


@pytest.mark.parametrize("train_vision", [False, True])
def test_a_worker_gets_the_images_and_the_present_tower(family_of, train_vision):
    family, tuning = family_of("qwen2_5_vl"), Tuning(train_vision=train_vision)
    actor = engine_of(ActorNetwork, family.folder, tuning, optimizer=OptimizerConfig(1, 1))
    make = partial(NativeGenerator, spec_of(ActorNetwork, family.source, tuning), StrategyOptions("fp32"))
    rollout = RemoteRollout(actor, [worker := Thread("worker", {})], make)
    for _ in range(2):
        got, wanted = (each.generate(family.prompts, range(6), WARM) for each in (rollout, NativeRollout(actor)))
        assert got == wanted
        for weight in actor.trainable.values():
            weight.data += 0.05 * torch.randn_like(weight)
        actor.steps += 1
    worker.close()


def decode_through_shards(cases):
    world = World.join()
    strategy = create_strategy("fsdp", world, StrategyOptions("fp32", generation="sharded"))
    for folder, train_vision, prompts, wanted in cases:
        spec = spec_of(ActorNetwork, Source.open(folder, "--pretrain"), Tuning(train_vision=train_vision))
        rollout = NativeRollout(strategy.prepare(spec, OptimizerConfig(1, 1)))
        for chosen in ([2], [0, 1, 3]), ([4], []):  # one rank has no image, and then no row
            numbers = chosen[world.rank]
            replies = rollout.generate([prompts[number] for number in numbers], numbers, GREEDY)
            assert tokens_of(replies) == [wanted[number] for number in numbers]


def test_sharded_ranks_with_and_without_images_finish_with_the_greedy_replies(family_of):
    cases = []
    for name, train_vision in ("qwen3_5", False), ("gemma3", True):
        family = family_of(name)
        cases.append((family.folder, train_vision, family.prompts, [family.greedy_reply(*p) for p in PROMPTS]))
    on_ranks(2, decode_through_shards, cases)
