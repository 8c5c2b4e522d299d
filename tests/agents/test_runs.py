"""Whole runs: on several ranks, after a kill, beside TRL, and from `coati check` and `coati chat`."""

import io
import os
import re
import signal
from functools import wraps
from pathlib import Path
from statistics import fmean

import pytest
from transformers import AutoTokenizer

import coati
from coati.cli import main
from coati.tools.chat.dialogue import Dialogue
from tests.support import tool_file
from tests.support.agents import FILE, ROWS, TOOLS
from tests.support.forks import Ranks, on_ranks, run_commands
from tests.support.models import plain_lm, weight_gap
from tests.support.runs import flags, outcome, read_rows, write_rows

TOOL_FLAGS = ["--tools", f"{FILE}:add", f"{FILE}:negate"]


@pytest.fixture(scope="module")
def command(callers, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    usual = {"prompt_dataset": write_rows(root / "rows.jsonl", ROWS), "precision": "fp32", "max_new_tokens": 30}
    usual |= {"eval_dataset": write_rows(root / "one.jsonl", ROWS[:1]), "lr": 1e-3, "num_episodes": 2}

    def command(algorithm, label="naive", ranks=1):
        """The arguments, and the run's folder. In evaluation, one rank has no sample."""
        path = root / f"{algorithm} {label} {ranks}"
        settings = usual | dict.fromkeys(["experience_batch_size", "train_batch_size"], 6 // ranks)
        if algorithm == "ppo":
            own = flags(pretrain=callers["qwen3"], environment=f"{FILE}:Game", normalize_rewards=True)
        else:
            own = flags(pretrain=callers["qwen2_5"], environment_factory=f"{FILE}:Tally", group_size=2, max_turns=3)
            own += [*TOOL_FLAGS, "--reward_fn", f"{FILE}:last_digit", f"{FILE}:tally"]
        return [algorithm, *flags(save_path=path, **settings), *own, "--strategy", *label.split()], path

    return command


def alone(command, algorithm):
    arguments, path = command(algorithm)
    if not path.exists():
        main(arguments)
    return path


OTHERS = ["fsdp", "colossalai_zero2", "colossalai_zero2_cpu", "accelerate"]
OTHERS += ["deepspeed_zero1", "deepspeed_zero2", "deepspeed_zero3"]


@pytest.mark.parametrize(
    "label", ["ddp", "fsdp --generation sharded", *(pytest.param(name, marks=pytest.mark.extra) for name in OTHERS)]
)
def test_two_ranks_give_the_result_of_one_process(command, callers, label):
    runs = {algorithm: command(algorithm, label, 2) for algorithm in ("ppo", "grpo")}
    on_ranks(2, run_commands, [arguments for arguments, _ in runs.values()])
    for algorithm, (_, got) in runs.items():
        wanted = alone(command, algorithm)
        for ours, theirs in zip(read_rows(got / "samples.jsonl"), read_rows(wanted / "samples.jsonl"), strict=True):
            assert ours.pop("advantage") == pytest.approx(theirs.pop("advantage"), abs=1e-3) and ours == theirs
        for ours, theirs in zip(read_rows(got / "metrics.jsonl"), read_rows(wanted / "metrics.jsonl"), strict=True):
            keys = [key for key in theirs if not key.startswith("time/")]
            assert {k: ours[k] for k in keys} == pytest.approx({k: theirs[k] for k in keys}, rel=1e-4, abs=2e-5)
            assert ours["turns"] > 1
        assert weight_gap(plain_lm(got), plain_lm(wanted), plain_lm(callers["qwen3"])) < 1e-4


@pytest.mark.extra
@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_gemini_which_has_no_fp32_follows_plain_bf16(command, algorithm):
    ours, got = command(algorithm, "colossalai_gemini --precision bf16 --num_episodes 1", 2)
    theirs, wanted = command(algorithm, "naive --precision bf16 --num_episodes 1")
    on_ranks(2, run_commands, [ours])
    main(theirs)
    samples = zip(read_rows(got / "samples.jsonl"), read_rows(wanted / "samples.jsonl"), strict=True)
    same = [one | {"advantage": 0} == other | {"advantage": 0} for one, other in samples]
    [first], [second] = (read_rows(path / "metrics.jsonl") for path in (got, wanted))
    # Its weights are rounded too, which can tip a draw, and the gradients of different samples say nothing.
    assert fmean(same) > 0.5 and first["first_ratio_error"] < 0.1 and first["turns"] > 1
    if all(same):
        assert first["grad_norm"] == pytest.approx(second["grad_norm"], rel=0.02)


def test_a_run_that_is_killed_inside_a_step_resumes_bit_for_bit(command):
    wanted = alone(command, "ppo")
    arguments, path = command("ppo", "naive --save_every 1 --resume True")
    os.environ["KILL_AT_STEP"] = str(round(6 * read_rows(wanted / "metrics.jsonl")[0]["turns"]) + 8)
    assert Ranks(1, run_commands, [arguments]).wait() == [-signal.SIGKILL]
    assert [each.name for each in (path / "checkpoints").iterdir()] == ["step-000001"]
    del os.environ["KILL_AT_STEP"]
    main(arguments)
    assert outcome(path) == outcome(wanted)


def test_rewards_logs_and_metrics_have_the_whole_transcript(command):
    path = alone(command, "grpo")
    samples = [row for row in read_rows(path / "samples.jsonl") if row["step"] == 1]
    metrics, totals = read_rows(path / "metrics.jsonl")[0], []
    for row in samples:
        results = [message for message in row["messages"] if message["role"] == "tool"]
        puts = [int(each["content"]) for each in results if each["name"] == "put" and "error" not in each["content"]]
        totals.append(total := puts[-1] if puts else int(re.findall(r"\d", row["prompt"][0]["content"])[0]))
        assert row["reward"] == pytest.approx(tool_file.last_digit([row["messages"]])[0] + total + total / 10)
    roles = [message["role"] for row in samples for message in row["messages"]]
    assert (metrics["turns"], metrics["tool_calls"]) == (roles.count("assistant") / 6, roles.count("tool") / 6)
    assert metrics["tool_calls"] > 0 and metrics["reward/environment"] == pytest.approx(fmean(totals) / 10)


def test_an_environment_needs_no_data_and_a_group_shares_its_seed(tiny, tmp_path):
    class Seeded(tool_file.Game):
        def reset(self, seed):
            super().reset(0)
            return str(seed % 1000)

    settings = {"num_episodes": 1, "experience_batch_size": 4, "group_size": 2, "max_new_tokens": 2}
    coati.train_grpo(
        coati.GRPOConfig(pretrain=tiny.causal("bloom"), environment=Seeded, save_path=tmp_path, **settings)
    )
    a, b, c, d = (row["prompt"][0]["content"] for row in read_rows(tmp_path / "samples.jsonl"))
    assert a == b != c == d and a.isdigit()


def test_one_tool_file_trains_in_coati_and_in_trl(callers, tmp_path):
    """Greedy, so that both must write the same transcripts and get the same rewards; then sampled, to learn."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    folder, seen = callers["qwen2_5"], []

    def noted(prompts, completions, environments, **columns):
        said = [[(m["role"], m["content"], m.get("tool_calls")) for m in messages] for messages in completions]
        seen.append(sorted(map(repr, zip(prompts, said, tool_file.tally(environments), strict=True))))
        return tool_file.last_digit(completions)

    shared = {"tools": TOOLS, "environment_factory": tool_file.Tally}
    for top_k in (1, 0):
        settings = {"max_steps": 1, "per_device_train_batch_size": 8, "num_generations": 2, "learning_rate": 1e-3}
        settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
        settings |= {"max_completion_length": 120, "max_tool_calling_iterations": 2, "save_strategy": "no"}
        arguments = trl.GRPOConfig(tmp_path / "trl", top_k=top_k, logging_steps=1, **settings)
        data, tokenizer = datasets.Dataset.from_list(ROWS), AutoTokenizer.from_pretrained(folder)
        theirs = trl.GRPOTrainer(plain_lm(folder), noted, arguments, data, processing_class=tokenizer, **shared)
        theirs.train()
        settings = {"num_episodes": 1, "experience_batch_size": 8, "group_size": 2, "lr": 1e-3, "max_turns": 3}
        settings |= {"prompt_dataset": ROWS, "reward_fn": noted, "max_new_tokens": 40, "save_path": tmp_path / "coati"}
        [ours] = coati.train_grpo(coati.GRPOConfig(pretrain=folder, top_k=top_k, **settings, **shared)).metrics
        logged = theirs.state.log_history[0]
        assert ours["tool_calls"] > 0 and logged["tools/call_frequency"] > 0
        if top_k:
            assert seen[0] == seen[1] and ours["reward"] == pytest.approx(logged["reward"])
    assert ours["grad_norm"] > 0 and logged["grad_norm"] > 0


def test_check_shows_the_samples_that_training_starts_with_and_writes_nothing(command, capsys):
    wanted = read_rows(alone(command, "grpo") / "metrics.jsonl")[0]
    arguments, path = command("grpo", "fsdp --num_prompts 3")
    capsys.readouterr()
    main(["check", *arguments])
    text = capsys.readouterr().out
    assert re.search(rf"reward +mean {wanted['reward']:.4g},", text) and not path.exists()
    assert re.search(rf"tool calls +{round(6 * wanted['tool_calls'])},", text) and "tool time" in text
    assert re.search(rf"tied groups +{round(3 * wanted['tied_groups'])} of 3", text)
    assert "assistant\n\u27e6<tool_call>" in text and "</tool_call><|im_end|>\u27e7\n<|im_start|>user" in text


def test_check_names_what_is_wrong_and_what_to_try(callers, tmp_path, capsys):
    broken = tmp_path / "broken.py"
    source = (
        Path(FILE).read_text().replace("return a + b", "raise OSError('\\x1b[2J')").replace("def negate", "def minus")
    )
    broken.write_text(source + "\nflat = lambda completions: [1] * len(completions)")
    usual = flags(pretrain=callers["qwen2_5"], prompt_dataset=write_rows(tmp_path / "rows.jsonl", ROWS), max_turns=2)
    main(["check", *usual, "--reward_fn", f"{broken}:flat", "--tools", f"{broken}:add", f"{broken}:minus"])
    text = capsys.readouterr().out
    for pattern in (
        "error: exception.*\n +Try: Fix the tool",
        "error: unknown tool.*\n +Try",
        r"deviation 0\n +Try: .*full marks",
        r"tied groups +4 of 4 \(100%\)\n +Try: .*See the advice on the reward",
    ):
        assert re.search(pattern, text), text
    main(["check", *usual, "--reward_fn", f"{broken}:flat", "--tools", f"{broken}:add", "--max_turns", "1"])
    assert re.search("by --max_turns\n +Try", capsys.readouterr().out)
    main(["check", *usual[:-2], "--reward_fn", f"{broken}:flat", "--max_new_tokens", "1", "--num_prompts", "1"])
    text = capsys.readouterr().out
    assert "by --max_new_tokens" in text and "tool calls" not in text and "\u27e6" in text


def test_chat_runs_tools_and_remembers_their_results(callers, monkeypatch, messages):
    received = []

    def noting(tool):
        return wraps(tool)(lambda **arguments: received.append(arguments) or arguments)

    tools = list(map(noting, TOOLS))
    dialogue = Dialogue(coati.ChatConfig(pretrain=callers["qwen2_5"], tools=tools, temperature=0, max_turns=3))
    [calls] = dialogue.say("Task 1.").turns
    function = calls[0].tool_calls[0]["function"]
    assert calls[1].content == str(function["arguments"]) == str(received[0])
    assert f"Call: {function['name']}(" in messages.text and f"Result: {calls[1].content}" in messages.text

    [rollout], prompts = dialogue.rollouts, []
    monkeypatch.setattr(rollout, "interact", lambda requests, *_: prompts.append(requests[0].prompt))
    dialogue.say("Task 2.")
    assert f"<tool_response>\n{calls[1].content}\n" in AutoTokenizer.from_pretrained(callers["qwen2_5"]).decode(
        prompts[0]
    )

    called = messages.text.count(f"Call: {function['name']}(")
    monkeypatch.setattr("sys.stdin", io.StringIO("Task 1.\n"))
    main(["chat", *flags(pretrain=callers["qwen2_5"], temperature=0, max_turns=3), *TOOL_FLAGS])
    assert messages.text.count(f"Call: {function['name']}(") > called
