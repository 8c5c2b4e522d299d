"""Runs with the user's own agent, against plain transformers, against --tools, and against each other."""

import asyncio
import itertools
import json
import shlex
import sys
import threading

import pytest
import torch
from agents.exceptions import AgentsException
from openai import AsyncOpenAI
from transformers import AutoTokenizer

import coati
from coati.cli import main
from coati.strategies import create_strategy
from coati.trainer import GRPOTrainer
from tests.support import outside_agents, tool_file
from tests.support.agents import ROWS, TOOLS
from tests.support.forks import on_ranks, run_commands
from tests.support.models import plain_lm, plain_log_probs, weight_gap
from tests.support.runs import flags, outcome, read_rows, write_rows

FILE = outside_agents.__file__
COMMAND = shlex.join([sys.executable, FILE])
USUAL = {"precision": "fp32", "max_new_tokens": 30, "lr": 1e-3, "num_episodes": 2, "log_samples": "all"}


@pytest.fixture(scope="module")
def command(callers, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    usual = USUAL | {"prompt_dataset": write_rows(root / "rows.jsonl", ROWS), "pretrain": callers["qwen2_5"]}
    usual["eval_dataset"] = write_rows(root / "one.jsonl", ROWS[:1])

    def command(name, algorithm="grpo", ranks=1, **settings):
        """The arguments, and the run's folder. In evaluation, one of two ranks has no sample."""
        sizes = {"experience_batch_size": 8 // ranks, "train_batch_size": 4 // ranks}
        sizes |= {} if algorithm == "ppo" else {"group_size": 2}
        own = {} if {"agent_command", "tools", "tasks"} & settings.keys() else {"agent": f"{FILE}:solve"}
        path = root / f"{algorithm} {name}"
        return [algorithm, *flags(save_path=path, **usual | sizes | own | settings)], path

    return command


def trained(command, name="usual", algorithm="grpo", **settings):
    arguments, path = command(name, algorithm, **settings)
    if not path.exists():
        main(arguments)
    return path


def played(folder, agent, rows=ROWS, **settings):
    """The trajectories of one episode, as they are trained on."""
    kept = []

    class Keeping(GRPOTrainer):
        def learn(self, sampled, watch, *others):
            kept.extend(sampled)
            return super().learn(sampled, watch, *others)

    sizes = {"num_episodes": 1, "experience_batch_size": 8, "group_size": 2, "num_update_steps": 1, "kl_coef": 0}
    config = coati.GRPOConfig(prompt_dataset=rows, agent=agent, **USUAL | sizes | settings)
    Keeping(create_strategy("naive", precision=config.precision), coati.models.Actor(folder), config=config).fit()
    return kept


def assert_alike(got, wanted, start):
    for ours, theirs in zip(read_rows(got / "samples.jsonl"), read_rows(wanted / "samples.jsonl"), strict=True):
        assert ours.pop("advantage") == pytest.approx(theirs.pop("advantage"), abs=1e-3) and ours == theirs
    assert weight_gap(plain_lm(got), plain_lm(wanted), plain_lm(start)) < 1e-4


def test_an_agent_gets_the_tokens_and_the_update_of_the_same_tools(callers, tmp_path):
    settings = {"temperature": 0.5, "max_turns": 3, "reward_fn": tool_file.last_digit}

    def result(name, arguments):
        try:
            value = getattr(tool_file, name)(**json.loads(arguments))
            return str(asyncio.run(value) if name == "negate" else value)
        except TypeError as error:
            return str({"error": str(error)})

    def like_coati(base_url, api_key, prompt):
        """It never stops by itself while there are calls, and so meets --max_turns."""
        while True:
            reply = outside_agents.post(base_url, api_key, messages=prompt, tools=outside_agents.TOOLS)
            texts = [result(**call["function"]) for call in reply.get("tool_calls", ())]
            texts += [str({"error": "The tool call is malformed."})] * ("<tool_call>" in (reply["content"] or ""))
            if not texts:
                return
            prompt += [reply, *({"role": "tool", "content": text} for text in texts)]

    ours = played(callers["qwen2_5"], like_coati, save_path=tmp_path / "agent", **settings)
    theirs = played(callers["qwen2_5"], None, tools=TOOLS, save_path=tmp_path / "tools", **settings)
    assert max(len(one.turn_lengths) for one in ours) > 1
    for one, other in zip(ours, theirs, strict=True):
        assert [(row.tokens, row.trained) for row in one.rows] == [(row.tokens, row.trained) for row in other.rows]
    assert weight_gap(*map(plain_lm, (tmp_path / "agent", tmp_path / "tools", callers["qwen2_5"]))) < 1e-4


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_every_call_is_trained_once_in_the_context_in_which_it_was_drawn(callers, tmp_path, name):
    model, tokenizer = plain_lm(callers[name]), AutoTokenizer.from_pretrained(callers[name])
    for sample in played(callers[name], outside_agents.wandering, save_path=tmp_path, temperature=0.7):
        assert sorted(sample.turn_numbers) == list(range(7)) and sample.length == sum(sample.turn_lengths)
        assert len(sample.rows) == 5 if name == "qwen2_5" else len(sample.rows) >= 5
        with torch.no_grad():  # `log_probs` are the decoder's here, so another context would show
            wanted = torch.cat([plain_log_probs(model, row, 0.7) for row in sample.rows])
        assert sample.sampler_log_probs is None and torch.allclose(sample.log_probs, wanted, atol=1e-4)
        assert len(set(sample.advantages.tolist())) == 1
        assert "Again 2." in tokenizer.decode(sample.rows[-1].tokens) and sample.messages[1]["content"] == "Again 2."
        assert sample.source.seen.turns[0].content == "Task 3. Play." and len(sample.side_dialogues) == 4


@pytest.mark.parametrize(
    "how", [{"agent": f"{FILE}:streaming"}, {"agent": f"{FILE}:plain"}, {"agent_command": COMMAND}]
)
def test_every_kind_of_agent_gives_the_same_run_bit_for_bit(command, how):
    got, wanted = trained(command, str(how)[-8:], **how), trained(command)
    assert outcome(got) == outcome(wanted)
    first = read_rows(wanted / "metrics.jsonl")[0]
    assert first["turns"] > 1 and first["rollout_gap"] < 1e-4 and first["first_ratio_error"] < 1e-4


@pytest.mark.parametrize("settings", [{}, {"num_update_steps": 1, "train_batch_size": 8, "kl_coef": 0}])
def test_timing_changes_no_bit_even_when_slow_agents_are_not_waited_for(command, settings):
    wanted = trained(command, f"quick {len(settings)}" if settings else "usual", **settings)
    got = trained(command, f"slow {len(settings)}", agent=f"{FILE}:slow", agent_patience=0, **settings)
    assert outcome(got) == outcome(wanted)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_slow_agent_holds_the_others_up_only_where_its_timing_could_tip_a_token(callers, tmp_path, precision):
    finished, places, seen = threading.Event(), itertools.count(), []

    def solve(base_url, api_key, prompt):
        if next(places) == 0:
            seen.append(finished.wait(60 if precision == "fp32" else 3))
        outside_agents.plain(base_url, api_key, prompt)
        finished.set()
        return 1.0

    played(callers["qwen2_5"], solve, save_path=tmp_path, precision=precision)
    assert seen == [precision == "fp32"]


@pytest.mark.parametrize("settings", [{}, {"overlap": True, "eval_every": 1}])
def test_a_resumed_run_is_the_unbroken_one(command, settings):
    settings |= {"num_episodes": 3, "save_every": 1, "keep_checkpoints": 3, "resume": True}
    arguments, path = command(f"resumed {len(settings)}", **settings)
    main(arguments)
    wanted = outcome(path)
    stopped, other = command(f"stopped {len(settings)}", plugin=_stopping_plugin(path.parent), **settings)
    with pytest.raises(SystemExit):
        main(stopped)
    assert [each.name for each in (other / "checkpoints").iterdir()] == ["step-000001"]
    main(command(f"stopped {len(settings)}", **settings)[0])
    assert outcome(other) == wanted
    gaps = [line["rollout_gap"] for line in wanted["metrics.jsonl"]]
    assert gaps[0] < 1e-4 and (gaps[1] > 1e-3) == ("overlap" in settings)  # older weights have drawn the tokens


def _stopping_plugin(folder):
    """It sends SIGTERM during the first update."""
    (folder / "stopping.py").write_text(
        "import signal\nfrom coati.trainer import GRPOTrainer\nupdate = GRPOTrainer.update\n"
        "def once(*arguments):\n    GRPOTrainer.update = update\n    signal.raise_signal(signal.SIGTERM)\n"
        "    return update(*arguments)\nGRPOTrainer.update = once\n"
    )
    return folder / "stopping.py"


OTHERS = ["fsdp", "colossalai_zero2", "accelerate", "deepspeed_zero1", "deepspeed_zero2", "deepspeed_zero3"]
OTHERS += ["deepspeed_zero3 --generation sharded", "fsdp --overlap True"]


@pytest.mark.parametrize(
    "label", ["ddp", "fsdp --generation sharded", *(pytest.param(name, marks=pytest.mark.extra) for name in OTHERS)]
)
def test_two_ranks_give_the_result_of_one_process(command, callers, label):
    runs = {algorithm: command(label, algorithm, 2) for algorithm in ("ppo", "grpo")}
    on_ranks(2, run_commands, [[*arguments, "--strategy", *label.split()] for arguments, _ in runs.values()])
    settings = {"name": "overlap", "overlap": True} if "overlap" in label else {}
    for algorithm, (_, got) in runs.items():
        assert_alike(got, trained(command, algorithm=algorithm, **settings), callers["qwen2_5"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_failing_at_a_limit_never_pays_better_than_finishing(command, tmp_path, ranks):
    rows = write_rows(tmp_path / "rows.jsonl", [ROWS[0] | {"cost": cost} for cost in (0, 0, 1, 3)])
    settings = {"prompt_dataset": rows, "eval_dataset": rows, "prompt_order": "file", "num_episodes": 1, "max_turns": 2}
    arguments, path = command(f"costly {ranks}", ranks=ranks, agent=f"{FILE}:costly", **settings)
    if ranks == 1:
        main(arguments)
    else:
        on_ranks(ranks, run_commands, [[*arguments, "--strategy", "ddp"]])
    rewards = {(row["columns"]["cost"], row["reward"]) for row in read_rows(path / "samples.jsonl")}
    assert rewards == {(0, -3), (1, -1), (3, -3)}


def test_an_agent_is_a_task_beside_tools_an_environment_and_single_replies_with_and_without_overlap(command, tmp_path):
    reward = f"{tool_file.__file__}:last_digit"
    tasks = [
        {"name": "own", "agent": f"{FILE}:solve", "reward_fn": reward},
        {"name": "tools", "tools": f"{tool_file.__file__}:add", "reward_fn": reward, "max_turns": 3},
        {"name": "game", "environment": f"{tool_file.__file__}:Game"},
        {"name": "single", "reward_fn": reward},
    ]
    (tmp_path / "tasks.yaml").write_text(json.dumps(tasks))
    paths = [trained(command, f"mix {how}", tasks=tmp_path / "tasks.yaml", overlap=how) for how in (False, True)]
    plain, ahead = (read_rows(path / "samples.jsonl") for path in paths)
    assert {row["task"] for row in ahead if row["step"] == 2} == {task["name"] for task in tasks}
    assert [row["completion"] for row in plain[:8]] == [row["completion"] for row in ahead[:8]]
    for row in (row for row in plain + ahead if row["task"] == "own"):
        parts = {"last_digit": tool_file.last_digit([row["messages"]])[0]}
        parts["agent"] = outside_agents.reward([*row["prompt"], *row["messages"]])
        assert row["reward_parts"] == pytest.approx(parts) and row["reward"] == pytest.approx(sum(parts.values()))


def test_distillation_generate_and_eval_need_no_reward(callers, tiny, tmp_path):
    def silent(base_url, api_key, start):
        outside_agents.plain(base_url, api_key, [{"role": "user", "content": f"Task {start}."}])

    folder, rows = callers["qwen2_5"], [{"start": start} for start in (1, 2)]
    usual = {"pretrain": folder, "prompt_dataset": rows, "precision": "fp32", "max_new_tokens": 30}
    student = plain_lm(folder)
    student.lm_head.weight.data *= 0.5
    student.save_pretrained(tmp_path / "student")
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "student")
    sizes = {"num_episodes": 1, "experience_batch_size": 4, "pretrain": tmp_path / "student"}
    config = coati.DistillConfig(**usual | sizes, agent=silent, teacher=folder, save_path=tmp_path / "run")
    [line] = coati.train_distill(config).metrics
    assert line["non_finite_samples"] == 0 and line["reward"] == pytest.approx(-line["teacher_kl"])
    assert line["grad_norm"] > 0

    coati.generate(coati.GenerateConfig(**usual, agent=silent, samples=2, output=tmp_path / "replies.jsonl"))
    for row, given in zip(read_rows(tmp_path / "replies.jsonl"), rows, strict=True):
        assert row["prompt"] == f"Task {given['start']}." and row["tools"] == outside_agents.TOOLS
        assert [messages[0]["role"] for messages in row["completions"]] == ["assistant"] * 2
    usual |= {"prompt_dataset": ROWS, "agent": outside_agents.solve, "output": tmp_path / "samples.jsonl"}
    results = coati.evaluate(coati.EvalConfig(**usual))
    samples = [[*ROWS[0]["prompt"], *one] for row in read_rows(usual["output"]) for one in row["completions"]]
    assert results["reward"] == pytest.approx(sum(map(outside_agents.reward, samples)) / 16)


def test_check_explains_each_fork(callers):
    def editing(base_url, api_key):
        messages = [{"role": "user", "content": "Task 1."}]
        for again in ("Task 1.", "Task 2."):
            messages += [outside_agents.post(base_url, api_key, messages=messages), {"role": "user", "content": "Go."}]
            messages[0]["content"] = again
        for _ in range(2):
            outside_agents.post(base_url, api_key, messages=messages)
        return 1.0

    config = coati.CheckConfig(
        pretrain=callers["qwen2_5"], agent=editing, num_prompts=1, group_size=2, max_new_tokens=1
    )
    report = coati.check(config).partition("--- Forks")[2]
    tokenizer = AutoTokenizer.from_pretrained(callers["qwen2_5"])
    asked = tokenizer.apply_chat_template([{"role": "user", "content": "Task 1."}], tokenize=False)
    shared = len(tokenizer.encode(asked.partition("1.")[0]))
    assert f"call 3 leaves call 2 after {shared} tokens" in report and "call 2 leaves" not in report
    assert "then it was  '1.<|im_end|>" in report and "but now is   '2.<|im_end|>" in report
    assert "asks again" in report and "4 forks cost" in report


def test_the_openai_agents_sdk_is_trained_unchanged(callers, tmp_path):
    async def solve(base_url, api_key, prompt, start):
        try:
            return len(await outside_agents.in_framework(base_url, api_key, prompt, streams=start % 2))
        except AgentsException:  # too many turns, or a tool that the model has made up
            return -1.0

    samples = played(callers["qwen2_5"], solve, save_path=tmp_path)
    assert not any(sample.fault for sample in samples) and all(len(sample.rows) == 1 for sample in samples)
    assert not torch.equal(plain_lm(tmp_path).lm_head.weight, plain_lm(callers["qwen2_5"]).lm_head.weight)


def test_256_agents_call_at_once(callers, tmp_path):
    started, everyone = [], asyncio.Event()

    async def solve(base_url, api_key, prompt):
        async with AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
            started.append(api_key)
            if len(set(started)) == 256:
                everyone.set()
            await everyone.wait()
            completion = await client.chat.completions.create(model="any", messages=prompt, max_tokens=3)
            return completion.usage.completion_tokens

    sizes = {"experience_batch_size": 256, "train_batch_size": 256, "agent_timeout": 120}
    samples = played(callers["qwen2_5"], solve, save_path=tmp_path, **sizes)
    assert [sample.reward for sample in samples] == [sample.length for sample in samples] and len(samples) == 256
