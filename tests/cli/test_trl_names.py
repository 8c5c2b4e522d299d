"""Somebody who writes TRL's names is told coati's."""

import copy
import pickle
import re
from dataclasses import InitVar, dataclass, fields

import pytest

import coati
from coati.cli.commands import COMMANDS
from coati.cli.parser import parse
from coati.config.trl_names import COATI_NAMES
from coati.trainer import GRPOTrainer, SFTTrainer
from tests.support.runs import ANSWERS, ROOT


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("grpo --num_generations 8", "--group_size"),
        ("grpo --max_steps 100", "--num_episodes, which counts rounds"),
        ("grpo --beta=0.1", "--kl_coef"),
        ("grpo --dataset_name a/b", "--prompt_dataset"),
        ("sft --dataset_name a/b", "--dataset"),
        ("sft --learning-rate 1e-5", "--lr"),
        ("sft --per_device_train_batch_size 2", "--batch_size"),
        ("ppo --per_device_train_batch_size 2", "--train_batch_size"),
        ("generate --model a/b", "--pretrain"),
    ],
)
def test_on_the_command_line_and_in_a_file(line, advice, tmp_path):
    command, name = re.match(r"(\w+) --([\w-]+)", line).groups()
    (tmp_path / "flags.yaml").write_text(f"{name}: 1")
    for words in (line.split(), [command, "--config", f"{tmp_path}/flags.yaml"]):
        with coati.errors.naming_flags(), pytest.raises(coati.UserError, match=f"In coati, that is {advice}"):
            parse(words)


def test_a_config_names_each_of_them_at_once():
    with pytest.raises(TypeError, match=r"learning_rate\. In coati, that is lr\. .*train_dataset.* is prompt_dataset"):
        coati.GRPOConfig(learning_rate=1e-5, train_dataset=[])
    with pytest.raises(coati.UserError, match="Did you mean max_epochs"):
        coati.SFTConfig(max_epoch=1)


def test_configs_are_still_copied_pickled_and_subclassed():
    @dataclass(frozen=True, kw_only=True)
    class Mine(coati.SFTConfig):
        note: InitVar[str]

        def __post_init__(self, note):
            super().__post_init__()

    config = coati.SFTConfig(lr=0.5)
    assert copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config and Mine(note="", lr=0.5).lr == 0.5


def test_a_model_under_the_name_of_a_family_is_pointed_to_pretrain(tiny):
    for settings in ({"model": "org/name"}, {"model": coati.models.Actor(tiny.causal("gpt2"))}):
        with pytest.raises(coati.UserError, match="goes in pretrain"):
            coati.train_sft(coati.SFTConfig(dataset=ANSWERS, **settings))
    with pytest.raises(coati.UserError, match="goes in rm_path"):
        coati.train_ppo(coati.PPOConfig(model="gpt2", rm_model="org/name"))


def test_a_trainer_that_is_called_as_trls_says_what_to_write(tiny):
    with pytest.raises(coati.UserError) as error:
        GRPOTrainer(model="org/name", reward_funcs=len, args=None, train_dataset=[])
    for advice in ("actor=", "reward=", "config=", "fit(prompt_dataset=", "train_grpo(coati.GRPOConfig(pretrain="):
        assert advice in str(error.value)
    with pytest.raises(coati.UserError, match=r"SFTConfig\(pretrain="):
        SFTTrainer(model="org/name")
    trainer = SFTTrainer(coati.strategies.create_strategy(), model=coati.models.Actor(tiny.causal("gpt2")))
    with pytest.raises(coati.UserError, match=r"fit\(dataset=.*config\.resume"):
        trainer.fit(train_dataset=ANSWERS, resume_from_checkpoint=True)
    with pytest.raises(AttributeError, match=r"Call fit\(\)"):
        trainer.train()


def test_the_table_names_real_settings_and_holds_those_of_the_manual():
    settings = {setting.name for command in COMMANDS.values() for setting in fields(command.config)}
    assert {name for names in COATI_NAMES.values() for name in names} <= settings
    tables = (ROOT / "docs/migrating.md").read_text().partition("\n## TRL 1.20")[2]
    renamed = re.findall(r"(?m)^\| ((?:`[a-z_0-9]+`(?:, )?)+) \| `", tables)
    assert len(renamed) > 20
    assert set(re.findall(r"`(\w+)`", " ".join(renamed))) - settings <= COATI_NAMES.keys()
