"""A fault ends with its call, or with its sample."""

import asyncio
import json
import os
import signal
import sqlite3
import sys
import threading
from collections import Counter

import pytest

import coati
from coati.rewards import waiting
from tests.support.agents import FILE, ROWS, scripted
from tests.support.runs import read_rows
from tests.support.tool_file import Game, Tally, add, last_digit


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tool(work):
    def run() -> str:
        """Run."""
        return work()

    return run


def fail(error):
    raise error


@pytest.fixture
def never():
    """Waits until the test is over."""
    yield (event := threading.Event()).wait
    event.set()


@pytest.mark.parametrize(
    ("said", "work", "error", "told"),
    [
        ('<tool_call>\n{"name": "run", \n</tool_call>', None, "malformed", "malformed"),
        ('<tool_call>\n{"name": "run", "arguments": 3}\n</tool_call>', None, "malformed", "malformed"),
        (call("run", x="\ud800"), None, "malformed", "malformed"),
        (call("run", x=float("nan")), None, "malformed", "malformed"),
        ("<tool_call>\nrun", None, "malformed", "malformed"),
        (call("__init__"), None, "unknown tool", "The tools are: run."),
        (call("run", x=1), None, "exception", "unexpected keyword argument 'x'"),
        (call("run"), lambda: 1 / 0, "exception", "division by zero"),
        (call("run"), lambda: fail(ValueError("x" * 10**6)), "exception", "xxx..."),
        (call("run"), lambda: sys.exit(3), "exception", "SystemExit(3)"),
        (call("run"), lambda: asyncio.to_thread(sys.exit, 4), "exception", "SystemExit(4)"),
        (call("run"), lambda: fail(KeyboardInterrupt), "exception", "KeyboardInterrupt"),
        (call("run"), lambda: 10**5000, "exception", "cannot be shown"),
        (call("run"), lambda: "x" * 10**7, "too long", "10000000 characters"),
        (call("run"), lambda: "x" * 3000, "too long", "3000 characters"),
        (call("run"), lambda: "file\udcff", None, "file\\udcff"),
        (call("run"), lambda: [{"type": "text", "text": "part"}], None, "part"),
    ],
)
def test_the_policy_gets_a_short_error_and_goes_on(said, work, error, told):
    with scripted(tools=tool(work)) as play:
        [own] = play([said + "</s>", "Sorry.</s>"])
    assert [each.error for each in own.calls] == [error] and own.ended and own.text == "Sorry."
    result = own.messages[1]["content"]
    assert told in result and len(result) < 250 and result in play.codec.tokenizer.decode(own.rows[0].tokens)


def test_a_call_that_hangs_times_out_and_a_coroutine_is_cancelled(never):
    cancelled = threading.Event()

    async def forever() -> str:
        """Wait."""
        try:
            await asyncio.sleep(1000)
        finally:
            cancelled.set()

    with scripted(tools=[tool(never), forever], tool_timeout=0.2) as play:
        [own] = play([call("run") + call("forever") + "</s>", "Sorry.</s>"])
    assert [each.error for each in own.calls] == ["time-out"] * 2 and own.ended and cancelled.wait(30)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_calls_of_all_samples_run_at_once(is_async):
    """None returns before all 64 have begun."""
    arrivals, all_are_here = [], asyncio.Event()

    async def meet():
        arrivals.append(number := len(arrivals))
        if len(arrivals) == 64:
            all_are_here.set()
        await all_are_here.wait()
        return number

    with scripted(tools=tool(meet if is_async else threading.Barrier(64, timeout=30).wait)) as play:
        samples = play([call("run") * 2 + "</s>", "Done.</s>"], [{}] * 32)
    assert sorted(int(each.text) for own in samples for each in own.calls) == list(range(64))


def test_an_environment_keeps_to_one_thread_and_its_calls_keep_their_order():
    class Notes:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def reset(self, seed):
            self.database.executescript("drop table if exists notes; create table notes (text)")

        def note(self, text: str) -> str:
            """Note.

            Args:
                text: What.
            """
            self.database.execute("insert into notes values (?)", [text])
            return "".join(text for (text,) in self.database.execute("select * from notes"))

        def close(self):
            self.database.close()

    with scripted(environment_factory=Notes) as play:
        for _ in range(2):
            for own in play(
                [call("note", text="a") + call("note", text="b") + call("close") + "</s>", "</s>"], [{}] * 3
            ):
                assert [each.error or each.text for each in own.calls] == ["a", "ab", "unknown tool"]


def test_an_instance_with_a_call_that_timed_out_finishes_its_sample_and_is_not_used_again(never):
    class Stuck(Tally):
        def hang(self) -> str:
            """Hang."""
            return never()

    with scripted(environment_factory=Stuck, tool_timeout=0.5) as play:
        [first] = play([call("hang") + call("put", a=2) + "</s>", "</s>"], [{"start": 1}])
        [second], [third] = (play(["</s>"], [{"start": 1}]) for _ in range(2))
    assert [each.error for each in first.calls] == ["time-out", None] and first.turn_rewards == [0, 0.3]
    assert first.environment is not second.environment is third.environment


def test_the_environment_column_chooses_and_each_kind_has_its_own_tools():
    class Silent:
        async def reset(self, **row):
            return f" {sorted(row)}"

    with scripted(environment_factory={"a": Tally, "b": Silent}, tools=add) as play:
        first, second = play([call("put", a=2) + "</s>", "</s>"], [{"environment": name, "start": 1} for name in "ab"])
        with pytest.raises(coati.UserError, match=r"environment is 'c', but must be one of .*: a, b"):
            play([], [{"environment": "c"}])
    assert (first.calls[0].text, first.turn_rewards) == ("3", [0, 0.3])
    assert (second.calls[0].error, second.turn_rewards) == ("unknown tool", [])
    assert second.prompt[0]["content"] == "Hi. ['prompt', 'start']"


@pytest.mark.parametrize("length", [3000, 10**7])
def test_a_first_observation_that_does_not_fit_drops_its_sample_alone(length):
    class Wordy(Game):
        def reset(self, start):
            return super().reset(0) * start

    with scripted(environment=Wordy) as play:
        long, short = play(["0</s>"], [{"start": length}, {"start": 1}])
    assert "no room in --max_seq_len" in long.fault and not long.rows and not short.fault and short.text == "0"


def test_an_observation_may_be_a_list_of_parts():
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    class Quiz:
        def reset(self, first):
            return first

        def step(self, reply):
            return parts("Once ", "more."), 0.0, reply == "Heron"

    firsts = [parts(" Which", " bird?"), [], [*parts("Look."), {"type": "image", "image": None}]]
    with scripted(environment=Quiz) as play:
        asked, silent, shown = play(["Crow</s>", "Heron</s>"], [{"first": first} for first in firsts])
    assert [own.prompt[0]["content"] for own in (asked, silent)] == ["Hi. Which bird?", "Hi."]
    assert asked.messages[1] == {"role": "user", "content": "Once more."} and "an image must be" in shown.fault


@pytest.fixture
def ppo(tiny, tmp_path):
    def train(environment, **settings):
        usual = {"prompt_dataset": ROWS, "num_episodes": 2, "experience_batch_size": 8, "max_new_tokens": 2}
        usual |= {"pretrain": tiny.causal("gpt2"), "save_path": tmp_path, "num_update_steps": 1}
        return coati.train_ppo(coati.PPOConfig(environment=environment, **usual | settings))

    return train


@pytest.fixture
def counted():
    """A game that notes how often each instance is closed."""

    class Counted(Game):
        closed = Counter()  # noqa: RUF012

        def __init__(self):
            self.closed[self] = 0

        def close(self):
            self.closed[self] += 1
            raise OSError("gone")

    yield Counted
    assert set(Counted.closed.values()) == {1}


def test_an_environment_that_breaks_drops_its_sample_alone(ppo, counted, never, tmp_path, messages):
    class Fragile(counted):
        def reset(self, how, **row):
            self.how = how
            return fail(ValueError("no level")) if how == "reset" else 3 if how == "number" else super().reset(0)

        def step(self, reply):
            faults = {"exit": sys.exit, "hang": never, "pair": lambda: ("", 1), "nan": lambda: ("", float("nan"), True)}
            return faults.get(self.how, lambda: Game.step(self, reply))()

        def get_reward(self):
            return "high" if self.how == "reward" else 1

    hows = ["reset", "number", "exit", "hang", "pair", "nan", "reward", "", "", ""]
    rows = [{"environment_needs": "no prompt", "how": how or "fine"} for how in hows]
    seen = []

    def watch(how, **columns):
        seen.extend(how)
        return [0] * len(how)

    result = ppo(Fragile, prompt_dataset=rows, experience_batch_size=10, tool_timeout=1, reward_fn=watch)
    for metrics in result.metrics:
        assert (metrics["dropped_samples"], metrics["non_finite_samples"], metrics["optimizer_steps"]) == (7, 0, 1)
    assert seen == ["fine"] * 6 and "Dropped 7 of 10 samples" in messages.text
    faults = " ".join(row.get("fault", "") for row in read_rows(tmp_path / "samples.jsonl"))
    for text in ("ValueError (no level)", "a text or None", "SystemExit", "no result", "finite reward", "a number"):
        assert text in faults


def test_many_broken_samples_in_a_row_stop_the_run_with_a_checkpoint(ppo, counted, tmp_path):
    class Failing(counted):
        resets, is_up = 0, False

        def reset(self, start):
            Failing.resets += 1
            return super().reset(start) if self.resets <= 8 or self.is_up else fail(ConnectionError("down"))

    with pytest.raises(coati.TrainingError, match=r"16 samples in a row were dropped.*ConnectionError \(down\)"):
        ppo(Failing, num_episodes=4)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]
    Failing.is_up = True
    ppo(Failing, num_episodes=4, resume=True)
    assert [row["dropped_samples"] for row in read_rows(tmp_path / "metrics.jsonl")] == [0, 8, 0, 0]


def test_environments_are_closed_when_a_reward_fails_and_when_the_data_is_refused(ppo, counted):
    with pytest.raises(coati.rewards.RewardError):
        ppo(counted, reward_fn=lambda prompts, completions: 1 / 0)
    with pytest.raises(coati.UserError, match="prompt_dataset"):
        ppo(counted, prompt_dataset="missing/rows.jsonl")
    assert len(counted.closed) == 9


def test_a_signal_ends_the_wait_for_a_step_and_the_run_is_saved(ppo, counted, never, tmp_path, monkeypatch):
    class Hanging(counted):
        resets = 0

        def reset(self, start):
            Hanging.resets += 1
            return super().reset(start)

        def step(self, reply):
            if self.resets > 8:
                os.kill(os.getpid(), signal.SIGTERM)
                never()
            return super().step(reply)

    monkeypatch.setattr(waiting, "GRACE_SECONDS", 0.1)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        ppo(Hanging, tool_timeout=1000)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": "add"}, "must be FILE.py:NAME"),
        ({"tools": f"{FILE}:sub"}, "has no 'sub'"),
        ({"tools": lambda a: a}, "cannot be described.*docstring"),
        ({"tools": [add, f"{FILE}:add"]}, "Two tools are named add"),
        ({"environment": Tally}, "has no step method.*environment_factory"),
        ({"environment": Game()}, "must have a class"),
        ({"environment": lambda level: Game()}, "without arguments"),
        ({"environment": [Game, Tally, Game]}, "two environments named Game"),
        ({"environment": Game, "environment_factory": Tally}, "Give one of them"),
        ({"environment": Game, "template": "none"}, "cannot tell turns apart"),
        ({"environment_factory": type("Idle", (), {"reset": lambda self: None})}, "no get_reward"),
        ({"tools": add}, "leaves no room in max_seq_len 130"),
    ],
)
def test_mistakes_are_named_with_their_cure(ppo, settings, message):
    with pytest.raises(coati.UserError, match=message):
        ppo(**{"environment": None, "reward_fn": last_digit if "tools" in settings else None} | settings)
