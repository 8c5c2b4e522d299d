import json

from tests.support.models import plain_lm
from tests.support.runs import ROOT, flags, run_on_ranks

PLUGIN = f"all_reduce --plugin {ROOT / 'examples/plugin.py'}"


def test_a_strategy_and_a_family_from_outside_the_package_train(cases, tmp_path):
    own_family = [
        "sft",
        *flags(model="gpt_neox", lora_rank=2, max_steps=2, max_datasets_size=8, save_path=tmp_path / "run"),
    ]
    commands = [cases.command("ppo", PLUGIN, 2), [*own_family, "--strategy", *PLUGIN.split()]]
    run_on_ranks(2, commands, tmp_path)
    cases.assert_matches_one_process("ppo", PLUGIN, 2)
    assert plain_lm(tmp_path / "run").config.model_type == "gpt_neox"
    assert json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["target_modules"] == [
        "query_key_value"
    ]
