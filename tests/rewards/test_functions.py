import asyncio
import inspect
import os
import re
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import coati
from coati.batch import Row
from coati.data import Conversation, EncodedPrompt, Prompt, Turn
from coati.distributed.signals import noted_signals
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.errors import Interrupted
from coati.rewards import Reward, RewardContext, RewardError, Trajectory, WeightedSum, final_number, waiting
from coati.rewards.build import functions_and_servers, reward_files
from tests.support.runs import count_vowels, outcome, torchrun

ASKED = [{"role": "user", "content": "Half of 1?"}]
REPLIES = {r"<think>Hm.</think> \boxed{\frac{1}{2}}": [7, 8, 7, 8, 7], r"\boxed{2}": [9, 8]}


def samples():
    seen = Conversation((Turn("user", "Half of 1?"),), "dialogue")
    source = EncodedPrompt(Prompt(seen, ASKED, {"solution": "$0.5$"}), seen, [5])
    return [
        Trajectory(source, [Row.reply([5], ids)], text, messages=[{"role": "assistant", "content": text}], answer=text)
        for text, ids in REPLIES.items()
    ]


def build(function, timeout=None, context=None):
    config = coati.PPOConfig(reward_fn=function, reward_timeout=timeout)
    [(_, built)] = functions_and_servers(config, built_in_tokenizer(), ["solution"], context or RewardContext(World()))
    return built


def totals(built, trajectories):
    return [score.total for score in built.start_scores(trajectories)()]


def reward(function, timeout=None, context=None):
    return partial(totals, build(function, timeout, context))


@pytest.fixture
def impatient(monkeypatch):
    for name in ("POLL_SECONDS", "NOTICE_SECONDS", "GRACE_SECONDS"):
        monkeypatch.setattr(waiting, name, 0.02)


def test_trls_own_rewards_give_what_they_give_when_called_as_trl_calls_them():
    trl = pytest.importorskip("trl.rewards")
    pytest.importorskip("math_verify")
    functions = [trl.accuracy_reward, trl.reasoning_accuracy_reward, trl.think_format_reward]
    functions += [trl.get_cosine_scaled_reward(8), trl.get_repetition_penalty_reward(2)]
    functions += [trl.get_soft_overlong_punishment(6, 3)]
    given = {"prompts": [ASKED] * 2, "completions": [[{"role": "assistant", "content": text}] for text in REPLIES]}
    given |= {"completion_ids": list(REPLIES.values()), "solution": ["$0.5$"] * 2}
    context = RewardContext(World())
    for function in functions:
        first, second = reward(function, context=context)(samples())
        assert [first, second] == function(**given) and first != second
    assert context.extras["solution"] == given["solution"] and len(context.extras["answer_parsed"]) == 2


def test_arguments_go_by_name_in_any_order_or_the_first_two_by_position():
    async def later(completion_ids):
        return list(map(len, completion_ids))

    class Later:
        async def __call__(self, **lists):
            return await later(lists["completion_ids"])

    for function in (
        lambda completion_ids, solution, **_: map(len, completion_ids),
        lambda solution, completion_ids, completions: map(len, completion_ids),
        lambda **lists: map(len, lists["completion_ids"]),
        lambda p, c, completion_ids: map(len, completion_ids) if p == [ASKED] * 2 else None,
        lambda *both: [5, 2] if both[1][1] == [{"role": "assistant", "content": r"\boxed{2}"}] else None,
        lambda completion_ids: later(completion_ids),
        later,
        Later(),
    ):
        assert reward(function)(samples()) == [5, 2]
    assert reward(final_number)(samples()) == reward("final_number")(samples()) == [1, 0]
    for function in (lambda: [], lambda texts: [], lambda completions, answer: []):
        with pytest.raises(coati.UserError, match="other columns: solution") as error:
            reward(function)
        assert error.value.exit_status == 2


def test_the_runs_state_and_loggers_reach_a_function_by_name_or_in_its_kwargs(messages):
    def curious(trainer_state, log_metric, log_extra, **lists):
        assert {name: len(values) for name, values in lists.items()} == dict.fromkeys(
            ["prompts", "completions", "completion_ids", "solution"], 2
        )
        log_metric("seen", 2)
        log_extra(column="note", values=["a", "b"])
        log_extra("short", ["a"])
        return [trainer_state.global_step / trainer_state.max_steps, trainer_state.epoch]

    context = RewardContext(World(), step=3, total_steps=4, epoch=1.5)
    assert reward(curious, context=context)(samples()) == [0.75, 1.5]
    assert (context.metrics, context.extras) == ({"seen": [2]}, {"note": ["a", "b"]})
    assert "1 values for 2 completions" in messages.text
    assert reward(lambda completions, **kwargs: curious(completions=completions, **kwargs), context=context)(
        samples()
    ) == [0.75, 1.5]


class Lengths(Reward):
    def __call__(self, batch):
        return [len(sample.completion_ids) + 10 * sample.ended for sample in batch]


def test_a_subclass_gets_trajectories_however_it_is_given(ppo, tmp_path):
    (tmp_path / "mine.py").write_text(f"from coati.rewards import Reward\n{inspect.getsource(Lengths)}mine = Lengths()")
    [got] = ppo(reward_fn=[Lengths(), f"{tmp_path}/mine.py:mine"], num_episodes=1).metrics
    assert got["reward/Lengths"] == got["reward/mine"] == pytest.approx(got["response_length"] + 10 * got["eos_rate"])
    for kind in (Lengths, f"{tmp_path}/mine.py:Lengths"):
        with pytest.raises(coati.UserError, match="is a class"):
            reward(kind)
    with pytest.raises(coati.UserError, match="without a __call__ method"):
        reward(type("Idle", (Reward,), {})())


def test_a_subclass_is_called_once_for_each_batch_and_its_failures_are_explained(impatient):
    class Scripted(Reward):
        def __call__(self, batch):
            sizes.append(len(batch))
            return next(acts)()

    sizes, acts = [], iter([list, lambda: 1 / 0, lambda: [1], lambda: time.sleep(600)])
    built = reward(Scripted(), 0.2)
    assert built([]) == []
    for message in ("Scripted raised ZeroDivisionError", "1 rewards for 2", "gave no result in 0.2 s"):
        with pytest.raises(RewardError, match=message):
            built(samples())
    assert sizes == [0, 2, 2, 2]


def test_async_functions_run_at_the_same_time_on_a_loop_that_lasts():
    ping, pong = asyncio.Queue(), asyncio.Queue()

    async def first(completions):
        ping.put_nowait(1)
        return [await pong.get()] * 2

    async def second(completions):
        pong.put_nowait(await ping.get() + 1)
        return [10, 20]

    both = WeightedSum({"a": build(first, 30), "b": build(second, 30)}, [1, 1])
    assert totals(both, samples()) == totals(both, samples()) == [12, 22]


def test_an_exit_inside_a_function_or_its_file_is_a_failure(tmp_path):
    async def leaves(completions):
        sys.exit(0)

    async def its_task_leaves(completions):
        await asyncio.gather(leaves(completions))

    for function in (lambda completions: sys.exit(0), leaves, its_task_leaves):
        with pytest.raises(coati.UserError, match="raised SystemExit") as error:
            reward(function, 30)(samples())
        assert error.value.exit_status == 1 and isinstance(error.value, RewardError)
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    with pytest.raises(coati.UserError, match="cannot be imported: SystemExit"):
        reward(f"{tmp_path}/script.py:f")


def sleeps(completions):
    time.sleep(600)


def backtracks(completions):
    re.match("(a+)+b", "a" * 80)


async def awaits(completions):
    await asyncio.Event().wait()


def hides_it(completions):
    with suppress(BaseException):
        time.sleep(600)
    return [0, 0]


@pytest.mark.parametrize("function", [sleeps, backtracks, awaits, hides_it])
def test_a_function_that_hangs_is_named_and_timed_out(function, impatient, messages):
    with pytest.raises(coati.UserError, match=f"{function.__name__} gave no result in 0.2 s") as error:
        reward(function, 0.2)(samples())
    assert error.value.exit_status == 1
    assert re.search(rf"has waited \d+ s for --reward_fn {function.__name__}", messages.text)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_wait_for_a_function_or_a_server(number, impatient):
    former = signal.signal(number, signal.SIG_DFL)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = coati.PPOConfig(reward_fn=sleeps, reward_url=f"http://127.0.0.1:{silent.getsockname()[1]}")
        for _, hanging in functions_and_servers(config, built_in_tokenizer(), [], RewardContext(World())):
            with noted_signals(), pytest.raises(Interrupted) as error:
                os.kill(os.getpid(), number)
                totals(hanging, samples())
            assert error.value.args == (number,)
    signal.signal(number, former)


ON_TWO_RANKS = """
import os, signal, time
from coati.distributed.signals import noted_signals
from coati.distributed.world import World
from coati.errors import Interrupted
from coati.rewards import waiting
from coati.runs.console import console

world = World.join()
waiting.NOTICE_SECONDS = waiting.GRACE_SECONDS = 0.3
waiter = waiting.Waiter(world, "the grader")
with console(world):
    with noted_signals():
        try:
            waiter.run(lambda: time.sleep(600) if world.rank else os.kill(os.getpid(), signal.SIGTERM))
        except Interrupted as error:
            numbers = world.gather(error.args[0])
    later = world.gather(waiter.run(lambda: time.sleep(1) or world.rank))
assert (numbers, later) == ([signal.SIGTERM] * 2, [0, 1])
"""


def test_a_signal_to_one_rank_ends_the_wait_of_another_which_says_so(tmp_path):
    (tmp_path / "ranks.py").write_text(ON_TWO_RANKS)
    said = torchrun(2, tmp_path / "ranks.py", timeout=200).stderr
    assert "Rank 1 has waited" in said and "Rank 1 waits no longer for the grader" in said


def test_a_function_keeps_the_main_thread_and_its_own_alarm(impatient):
    def timed(completions):
        former = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with suppress(ZeroDivisionError):
            time.sleep(600)
        signal.signal(signal.SIGALRM, former)
        return [threading.current_thread() is threading.main_thread()] * 2

    assert reward(timed, 60)(samples()) == [1, 1]


def test_functions_and_servers_have_a_time_limit_by_default():
    config = coati.PPOConfig(reward_url="http://127.0.0.1:1")
    [(_, server)] = functions_and_servers(config, None, [], RewardContext(World()))
    assert (build(sleeps).waiter.timeout, server.timeout) == (600, 180)


def test_the_time_limit_holds_when_training_is_not_on_the_main_thread(impatient):
    released = threading.Event()
    with ThreadPoolExecutor(1) as trainer:
        assert trainer.submit(lambda: reward(lambda completions: [1, 2])(samples())).result() == [1, 2]
        failure = trainer.submit(lambda: reward(lambda completions: released.wait(), 0.2)(samples())).exception()
    released.set()
    assert isinstance(failure, RewardError) and "gave no result in 0.2 s" in str(failure)


def test_reward_files():
    config = coati.PPOConfig(reward_fn=["a/b.py:f", "final_number", sleeps, "a/b.py:g", "c.py:f"])
    assert reward_files(config) == [Path("a/b.py"), Path("c.py")]


def test_a_signal_during_a_hang_saves_and_the_run_resumes_exactly(ppo, tmp_path, impatient):
    hangs = [True]

    def vowels(prompts, completions, trainer_state):
        if trainer_state.global_step == 1 and hangs and hangs.pop():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        return count_vowels(prompts, completions)

    with pytest.raises(SystemExit, match="143"):
        ppo(reward_fn=vowels, save_path=tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]
    assert outcome(ppo(reward_fn=vowels, save_path=tmp_path, resume=True).path) == outcome(ppo(reward_fn=vowels).path)
