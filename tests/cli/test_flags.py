import re
import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import pytest

import coati
from coati.cli.commands import COMMANDS, Command
from coati.cli.parser import parse
from coati.config.options import Options, option, positional
from tests.support.runs import run


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_answers_without_importing_torch(command):
    done = run(sys.executable, "-X", "importtime", "-m", "coati", *command, "--help")
    assert "usage: coati" in done.stdout and "coati.cli" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize(
    ("words", "value"), [([], False), (["--test"], True), (["--test", "True"], True), (["--test", "False"], False)]
)
def test_booleans_work_bare_or_with_a_value_and_dashes_equal_underscores(words, value):
    config = coati.RewardConfig(test=value, max_len=9, lora_rank=2)
    assert parse(["reward", *words, "--max-len", "9", "--lora_rank=2"]) == ("reward", config)


def test_a_yaml_file_sets_flags_and_the_command_line_wins(tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 1e-4\nseed: 1\ngrad-checkpoint: yes\nlog_with: [wandb]\nsubset: null\n")
    _, config = parse(["sft", "--seed", "2", "--config", str(tmp_path / "a.yaml")])
    assert config == coati.SFTConfig(lr=1e-4, seed=2, grad_checkpoint=True, log_with="wandb")


@pytest.mark.parametrize("settings", [{"lr": -1.0}, {"batch_size": 1.5}, {"lr": float("nan")}, {"precision": "fp8"}])
def test_python_configs_are_checked_as_flags_are(settings):
    with pytest.raises(coati.UserError, match=f"^{next(iter(settings))} is "):
        coati.SFTConfig(**settings)


@dataclass(frozen=True, kw_only=True)
class Copy(Options):
    file: str = positional("what to copy")
    folders: tuple[str, ...] = positional("where to", "DIR")
    shares: float | Sequence[float] | None = option(None, "how much", least=0)


@pytest.fixture
def copy(monkeypatch):
    monkeypatch.setitem(COMMANDS, "copy", Command(Copy, print))
    return lambda line: parse(["copy", *line.split()])[1]


def test_arguments_without_a_flag(copy, tmp_path):
    assert copy("a b") == Copy(file="a", folders=[Path("b")]) and copy("a b").folders == ("b",)
    assert copy("--shares=1 a b c,d") == Copy(file="a", folders=("b", "c,d"), shares=1.0)
    (tmp_path / "a.yaml").write_text("file: x\nfolders: [y, z]\n")
    assert copy(f"a --config {tmp_path}/a.yaml") == Copy(file="a", folders=("y", "z"))
    with pytest.raises(coati.UserError, match="`coati copy` needs DIR: where to"):
        copy("a")
    with pytest.raises(coati.UserError, match="DIR is empty"):
        Copy(file="a", folders=[])


def test_a_flag_with_several_values(copy):
    for line in ("--shares 1 2", "--shares 1,2", "--shares 1 --shares 2"):
        assert copy(f"a b {line}").shares == (1.0, 2.0)
    assert copy("a b --shares 1").shares == 1.0
    with pytest.raises(coati.UserError, match=r"shares is -2\.0, but must be at least 0"):
        copy("a b --shares 1 -2")


def help_groups(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([command, "--help"])
    _, *parts = re.split(r"(?m)^(\w[\w ,]*):$", capsys.readouterr().out)
    return {title: re.findall(r"(?m)^  --(\w+)", text) for title, text in zip(parts[::2], parts[1::2], strict=True)}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_each_flag_once_in_short_groups_with_the_main_ones_first(command, capsys):
    groups = help_groups(command, capsys)
    flags = [setting.name for setting in fields(COMMANDS[command].config) if "positional" not in setting.metadata]
    hidden = [setting.name for setting in fields(COMMANDS[command].config) if setting.metadata["help"] == SUPPRESS]
    assert sorted(flag for shown in groups.values() for flag in shown) == sorted({"config", *flags} - {*hidden})
    assert next(iter(groups)) == "main flags" and len(groups["main flags"]) <= 12
    assert max(map(len, groups.values())) <= 30


def test_a_new_flag_finds_its_group_by_its_class(monkeypatch, capsys):
    @dataclass(frozen=True, kw_only=True)
    class WebSearchOptions(Options):
        hits: int = option(3, "the best 5% of pages")

    @dataclass(frozen=True, kw_only=True)
    class QuizConfig(WebSearchOptions, coati.PPOConfig):
        questions: int = option(3, "how many")
        top_k: int = option(3, "another default")

    monkeypatch.setitem(COMMANDS, "quiz", Command(QuizConfig, print))
    groups = help_groups("quiz", capsys)
    assert (groups["web search flags"], groups["quiz flags"]) == (["hits"], ["questions"])
    assert "top_k" in groups["sampling"] and {"pretrain", "prompt_dataset", "rm_path"} <= {*groups["main flags"]}


def test_a_data_flag_takes_one_source_or_several_files(tmp_path):
    (tmp_path / "flags.yaml").write_text("dataset: [a.jsonl, b.csv]\neval_dataset: owner/name")
    for arguments in (["--dataset", "a.jsonl", "b.csv"], ["--dataset=a.jsonl", "--dataset=b.csv"], []):
        _, config = parse(["sft", *arguments, "--config", str(tmp_path / "flags.yaml")])
        assert (config.dataset, config.eval_dataset) == (["a.jsonl", "b.csv"], "owner/name")
    assert parse(["data", "a.jsonl", "b.csv"])[1].file == ["a.jsonl", "b.csv"]
    assert parse(["sft", "--dataset", "folder"])[1].dataset == "folder"
