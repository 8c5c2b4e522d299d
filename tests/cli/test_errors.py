"""A mistake ends the run with status 2 and one message, and an earlier run stays as it was."""

import re
import shlex
import shutil

import pytest

from coati.cli import main
from tests.support.runs import ANSWERS, PAIRS, ROOT, torchrun, write_rows

REWARDS = """
def short(prompts, completions): return [1.0]
def wordy(prompts, completions): return completions
def needy(prompts, completions, solution): return [1.0] * len(prompts)
def broken(prompts, completions):
    import os
    return [1 / (int(os.environ.get("RANK", 1)) - 1)] * len(prompts)
"""
MISTAKES = {
    "sft --model gpt2 --dataset nowhere.jsonl": "--dataset nowhere.jsonl: there is no such file",
    "sft --model gpt2 --dataset empty.jsonl": "empty.jsonl has no rows",
    "reward --model gpt2 --dataset answers.jsonl": "answers.jsonl, line 1: a column is missing.*chosen and rejected",
    "sft --strategy zero9": "--strategy 'zero9' is unknown. Choose one of: naive, ddp",
    "sft --model gpt9": "--model 'gpt9' is unknown",
    "sft --model deberta": "can only be a reward model",
    "sft --pretrain lm --model bloom": "--model is bloom, but --pretrain lm is a gpt2",
    "sft --pretrain ./nowhere": "--pretrain ./nowhere: there is no such folder",
    "sft --pretrain untokenized": "--pretrain untokenized .*tokenizer",
    "sft --pretrain corrupt --dataset answers.jsonl": "--pretrain corrupt cannot be loaded",
    "sft --pretrain remote": "--trust_remote_code",
    "sft --pretrain lm --max_len 131": "--max_len is 131 tokens.*context of 130",
    "sft --pretrain earlier": "--pretrain earlier is inside --save_path",
    "sft --model gpt2 --save_path lm": "neither empty nor a coati run",
    "sft --model gpt2 --save_path empty.jsonl": "is a file",
    "sft --batchsize 3": "Did you mean --batch_size",
    "sft --batch_size many": "--batch_size is 'many', but must be a whole number",
    "sft --log_with paper": "--log_with 'paper' is unknown",
    "sft --config rewards.py": "--config rewards.py",
    "reward --model_path lm --dataset pairs.jsonl": "--model_path lm has no trained head",
    "ppo --pretrain lm": "PPO needs a reward",
    "ppo --pretrain lm --rm_path lm": "--rm_path lm has no trained head",
    "ppo --pretrain lm --rm_path lm --reward_fn rewards.py:short --reward_weights 1": "1 weights for 2 rewards",
    "ppo --model gpt2 --reward_fn rewards.py:short --reward_weights 0": "all 0",
    "ppo --model gpt2 --reward_fn final_number": "needs the right answer in a column named answer",
    "ppo --model gpt2 --reward_fn exact_match,final_number": "Put spaces between several",
    "ppo --model gpt2 --reward_url 127.0.0.1:5000": "--reward_url must have the form",
    "ppo --model gpt2 --reward_fn rewards.py:short --rm_quantize 8bit": "no reward model",
    "ppo --model gpt2 --quantize 4bit": "Add --lora_rank for QLoRA, or use --rm_quantize",
    "ppo --pretrain lm --rm_model gpt2 --max_seq_len 131": "--max_seq_len is 131 tokens",
    "ppo --pretrain lm --rm_model gpt2 --max_input_len 100 --max_new_tokens 31": "--max_new_tokens is 131 tokens",
    "ppo --model gpt2 --max_seq_len 64 --max_input_len 64": "leaves no room",
    "ppo --model gpt2 --temperature 0": "--temperature",
    "ppo --model gpt2 --reward_fn rewards.py": "FILE.py:NAME",
    "ppo --model gpt2 --reward_fn rewards.py:absent": "has no function 'absent'",
    "ppo --model gpt2 --reward_fn rewards.py:needy": "solution",
    "ppo --model gpt2 --max_new_tokens 2 --reward_fn rewards.py:short": "1 rewards for 72 completions",
    "ppo --model gpt2 --max_new_tokens 2 --reward_fn rewards.py:wordy": "must return a list of numbers",
    "ppo --model gpt2 --max_new_tokens 2 --reward_fn rewards.py:broken": "ZeroDivisionError.*rewards.py, line 7",
    "demo --pretrain ./nowhere": "no such folder",
    "score --dataset pairs.jsonl": "needs --rm_path",
    "score --rm_path lm --dataset pairs.jsonl": "has no trained head",
    "chat --pretrain lm --input hi --max_new_tokens 130": "context of 130",
}


@pytest.fixture(scope="module")
def desk(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("desk")
    for name in ("lm", "corrupt", "remote"):
        shutil.copytree(tiny.causal("gpt2"), folder / name)
    shutil.copytree(folder / "lm", folder / "untokenized", ignore=shutil.ignore_patterns("tokenizer*"))
    (folder / "corrupt/model.safetensors").write_bytes(b"half a download")
    (folder / "remote/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (folder / "remote/own.py").write_text("open('ran', 'w')")
    (folder / "rewards.py").write_text(REWARDS)
    for name, rows in {"empty": [], "answers": ANSWERS, "pairs": PAIRS}.items():
        write_rows(folder / f"{name}.jsonl", rows)
    main(["sft", "--model=gpt2", f"--dataset={folder}/answers.jsonl", f"--save_path={folder}/earlier"])
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_explained_and_overwrites_nothing(desk, line, monkeypatch, capsys):
    monkeypatch.chdir(desk)
    command, *rest = shlex.split(line)
    before = contents(desk)
    with pytest.raises(SystemExit) as exit:
        main([command, *([] if command in ("score", "chat") else ["--save_path=earlier", "--overwrite"]), *rest])
    output = capsys.readouterr()
    status = 1 if "--max_new_tokens 2 " in line else 2  # those fail once the run has begun
    assert exit.value.code == status and output.out == "" and output.err.count("coati: error:") == 1
    assert re.search(MISTAKES[line], output.err.partition("coati: error:")[2]), output.err
    assert contents(desk) == before


@pytest.mark.parametrize(
    "words",
    ["--num_episodes none", "--model gpt2 --max_new_tokens 2 --reward_fn rewards.py:broken --save_path earlier"],
)
def test_a_mistake_on_all_ranks_or_on_one_ends_them_all_with_one_message(desk, words):
    before = contents(desk)
    done = torchrun(2, ROOT / "examples/train_prompts.py", *words.split(), cwd=desk, check=False, timeout=200)
    status = 1 if "broken" in words else 2
    ours, _, report = done.stderr.partition(f"failed (exitcode: {status})")
    assert ours.count("coati: error:") == 1 and "Traceback" not in ours
    assert len(re.findall(rf"exitcode\s+: {status} ", report)) == 2
    assert contents(desk) == before
