"""The order of prompts, and prompts that come as a stream."""

import json
import os
from collections import Counter
from itertools import count, islice

import pytest
import torch

import coati
from coati import Task
from coati.assembly.settings import Episodes
from coati.data.splits import PromptData
from coati.models import Source
from coati.sampling import Task as SampledTask
from coati.sampling.order import PromptOrder
from coati.seeding import cycled
from tests.sampling import test_mixtures
from tests.sampling.test_mixtures import token_sum, train, weights_of
from tests.sampling.test_tasks import TwoTurns
from tests.support.forks import Ranks
from tests.support.runs import outcome, read_rows

config = test_mixtures.config  # the fixture


def endless(word="Task"):
    return ({"prompt": f"{word} {number:02}", "number": number} for number in count())  # of one length


def numbered(size):
    return list(islice(endless(), size))


def only_thirds_vary(completion_ids, number, **others):
    return [reward * (n % 3 == 0) for reward, n in zip(token_sum(completion_ids), number, strict=True)]


class Numbers:
    """A reward that notes the `number` of each pair of samples."""

    def __init__(self):
        self.seen = []

    def __call__(self, completion_ids, number, **others):
        self.seen += number[::2]
        return token_sum(completion_ids)


class Crash(coati.Callback):
    def on_episode(self, episode, metrics, samples):
        assert episode < 2


def order_of(name, size, groups=4):
    task = SampledTask(PromptData(range(size), order=name), None)
    return PromptOrder([task], Episodes(groups, 1, groups, 1, 0), seed=5)


def drawn(draw):
    return [prompt for _, prompt in draw.prompts]


@pytest.mark.parametrize("name", ["shuffled", "adaptive"])
def test_without_ties_the_adaptive_order_is_the_shuffled_one(name):
    order, prompts = order_of(name, 7), []
    for episode in range(1, 6):
        prompts += drawn(draw := order.draw(episode))
        order.note(draw, [False] * 4)
    assert prompts == cycled(7, 0, 20, 5, "prompts")


def test_a_tied_prompt_is_drawn_less_often_until_it_is_untied_again():
    order, early, late = order_of("adaptive", 40), Counter(), Counter()
    for episode in range(1, 4001):
        prompts = drawn(draw := order.draw(episode))
        (early if episode <= 2000 else late).update(prompts)
        order.note(draw, [prompt >= (10 if episode <= 2000 else 11) for prompt in prompts])
    assert all(3 <= early[tied] < early[0] / 30 for tied in range(10, 40))
    assert late[10] > late[0] / 4 and all(1 <= late[tied] < late[0] / 30 for tied in range(11, 40))


def test_a_prompt_that_was_untied_is_soon_back_after_one_tie():
    order, prompts = order_of("adaptive", 40), []
    for episode in range(1, 41):
        prompts += drawn(draw := order.draw(episode))
        order.note(draw, [11 <= episode <= 20 and prompt < 20 for prompt in drawn(draw)])
    assert set(prompts[80:]) == set(range(40))


def test_a_draw_that_is_made_ahead_stays_as_it_is_even_if_all_is_tied():
    order = order_of("adaptive", 6)
    for episode in range(1, 30):
        draw, ahead = order.draw(episode), drawn(order.draw(episode + 1))
        order.note(draw, [True] * 4)
        resumed = order_of("adaptive", 6)
        resumed.restore(json.loads(json.dumps(order.state())))
        assert drawn(order.draw(episode + 1)) == drawn(resumed.draw(episode + 1)) == ahead
        assert drawn(order.draw(episode)) == drawn(draw)


def test_each_task_has_its_own_order(config):
    in_order, shuffled = Numbers(), Numbers()
    tasks = [Task(name="a", reward_fn=in_order), Task(name="b", reward_fn=shuffled, prompt_order="shuffled")]
    train(run := config(tasks=tasks, prompt_dataset=numbered(5), prompt_order="file", num_episodes=3))
    assert in_order.seen == [0, 1, 2, 3, 4, 0] and shuffled.seen == cycled(5, 0, 6, run.seed, "prompts")


def test_grpo_tells_the_adaptive_order_of_its_ties(config):
    settings = {"prompt_dataset": numbered(12), "reward_fn": only_thirds_vary, "num_episodes": 6, "group_size": 4}
    lines = train(config(prompt_order="adaptive", experience_batch_size=16, **settings)).metrics
    assert sum(line["tied_groups"] for line in lines[:3]) == 2  # the first pass: eight of twelve groups
    assert sum(line["tied_groups"] for line in lines[3:]) <= 1


def mixed(**settings):
    adaptive = Task(name="adaptive", prompt_dataset=numbered(4), prompt_order="adaptive", weight=3)
    tasks = [adaptive, Task(name="stream", prompt_dataset=settings.pop("stream", None) or endless())]
    return {"tasks": tasks, "reward_fn": only_thirds_vary, "num_episodes": 4, "save_every": 1} | settings


@pytest.mark.parametrize("settings", [{"dynamic_sampling": True, "max_resamples": 1}, {"overlap": True}])
def test_an_adaptive_order_and_a_stream_resume_exactly(config, settings):
    whole = train(config(name="whole", **mixed(**settings)))
    with pytest.raises(AssertionError):
        train(config(**mixed(**settings)), [Crash()])
    assert outcome(train(config(**mixed(**settings), resume=True)).path) == outcome(whole.path)


def train_mixed(settings):
    train(coati.GRPOConfig(**settings | mixed(dynamic_sampling=True, max_resamples=1)))


def train_on_own_stream(settings):
    with pytest.raises(coati.UserError, match="gives the ranks different prompts"):
        train(coati.GRPOConfig(**settings | {"prompt_dataset": endless(os.environ["RANK"]), "reward_fn": token_sum}))


def test_two_ranks_draw_the_same_prompts_as_one_and_must_have_the_same_stream(config, tmp_path):
    train_mixed(vars(config(name="one")))
    halves = vars(config(name="two", experience_batch_size=4, train_batch_size=4))
    assert Ranks(2, train_mixed, halves).wait() == [0, 0]
    one, two = ([row["prompt"] for row in read_rows(tmp_path / name / "samples.jsonl")] for name in ("one", "two"))
    assert one == two
    assert Ranks(2, train_on_own_stream, halves).wait() == [0, 0]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (coati.PPOConfig, {"prompt_order": "adaptive"}, "only GRPO"),
        (coati.PPOConfig, {"tasks": [Task(name="b", prompt_order="adaptive")]}, "Task b: .*only GRPO"),
        (coati.GRPOConfig, {"prompt_order": "adaptive", "prompt_dataset": endless()}, "Pass a list"),
        (coati.GRPOConfig, {"prompt_dataset": endless(), "max_epochs": 1, "num_episodes": None}, "num_episodes too"),
        (coati.GRPOConfig, {"prompt_dataset": iter([])}, "has no rows"),
        (coati.GRPOConfig, {"prompt_dataset": count(), "skip_bad_rows": True}, "10000 unusable rows in a row"),
    ],
)
def test_an_order_that_cannot_work_is_refused_before_a_model_loads(config, monkeypatch, kind, settings, message):
    monkeypatch.setattr(Source, "load", pytest.fail)
    with pytest.raises(coati.UserError, match=message):
        train(config(kind, **{"prompt_dataset": numbered(3), "reward_fn": token_sum} | settings))


def test_an_endless_stream_is_read_as_needed_and_trains_as_a_list_in_file_order(config):
    stream, settings = endless(), {"reward_fn": only_thirds_vary, "num_episodes": 3, "max_input_len": 4}
    train(streamed := config(name="streamed", prompt_dataset=stream, **settings))
    train(listed := config(name="listed", prompt_dataset=numbered(20), prompt_order="file", **settings))
    assert next(stream)["number"] == 12 and torch.equal(weights_of(streamed), weights_of(listed))


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(numbered(10))

    def __len__(self):
        return 10


@pytest.mark.parametrize(
    ("rows", "settings", "numbers"),
    [
        (Rows, {"num_episodes": 3}, [*range(10), 0, 1]),
        (endless, {"num_episodes": 9, "max_epochs": 1, "max_datasets_size": 12}, list(range(12))),
    ],
)
def test_a_stream_that_ends_comes_again_unless_max_epochs_ends_the_run(config, rows, settings, numbers):
    train(config(prompt_dataset=rows(), reward_fn=(reward := Numbers()), **settings))
    assert reward.seen == numbers


def test_a_bad_row_is_named_and_the_run_resumes_once_it_is_mended(config):
    def stream(row, place=13):
        return (row if given["number"] == place else given for given in endless())

    settings = {"reward_fn": token_sum, "num_episodes": 4}
    with pytest.raises(coati.UserError, match="prompt_dataset, row 14: a row must be an object"):
        train(config(prompt_dataset=stream(7), **settings))
    with pytest.raises(coati.UserError, match="has changed: it does not give the 12 prompts"):
        train(config(prompt_dataset=stream({"prompt": "Another"}, place=10), resume=True, **settings))
    with pytest.raises(coati.UserError, match="row 14: it needs a chat template"):
        chat = {"prompt": [{"role": "user", "content": "Hi"}]}
        train(config(prompt_dataset=stream(chat), resume=True, **settings))
    assert len(train(config(prompt_dataset=endless(), resume=True, **settings)).metrics) == 4


def test_rows_that_are_left_out_and_new_columns_are_named(config, messages):
    rows = numbered(14)
    rows[9]["prompt"], rows[11]["level"] = "long " * 9999, 1
    train(config(prompt_dataset=iter(rows), reward_fn=(reward := Numbers()), num_episodes=3))
    assert reward.seen == [*range(9), 10, 11, 12]
    said = messages.text
    assert "prompt_dataset, row 10: it does not fit" in said
    assert "row 12: reward functions do not get the new column 'level'" in said


def test_a_stream_may_give_an_environment_rows_without_text(config):
    class Game(TwoTurns):
        def reset(self, number, **row):
            return super().reset() + f"Level {number}"

    def samples(name, rows):
        result = train(config(name=name, prompt_dataset=rows, environment=Game, num_episodes=3, prompt_order="file"))
        return read_rows(result.path / "samples.jsonl")

    rows = [{"number": number} for number in range(12)]
    assert samples("streamed", iter(rows)) == samples("listed", rows)


def test_a_hand_written_loop_gets_the_same_prompts_until_it_steps(config):
    with coati.PPOLoop(config(coati.PPOConfig, prompt_dataset=endless())) as loop:
        for first in (0, 8):
            for _ in range(2):
                texts = loop.tokenizer.batch_decode(queries := loop.prompts(), skip_special_tokens=True)
                assert texts == [f"Task {number:02}" for number in range(first, first + 8)]
            loop.step(queries, loop.generate(queries), list(range(8)))
