import sys

import pytest

import coati
from coati.cli.commands import COMMANDS
from coati.cli.parser import parse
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
    with pytest.raises(coati.UserError, match=f"--{next(iter(settings))} is "):
        coati.SFTConfig(**settings)
