"""Stored data is brought up to date in one module. Whole runs of each release are resumed in the files beside this."""

import json
import re
import runpy
import shutil
import zlib
from dataclasses import fields

import pytest

import coati
from coati import migration
from coati.runs.folder import read_record
from coati.runs.settings import conflicts, ends_alike, settings_of
from tests.support.runs import ROOT

FIXTURES = ROOT / "tests/fixtures"


def stored_state(release, run="grpo-run"):
    return json.loads((FIXTURES / release / run / "checkpoints/step-000002/state.json").read_text())


def test_the_first_objective_is_what_the_second_release_stored_as_its_default():
    first, second = stored_state("first-release"), stored_state("second-release")["settings"]
    upgraded = migration.upgraded_checkpoint(first)["settings"]
    added = {name: upgraded[name] for name in upgraded.keys() - first["settings"].keys()}
    not_as_by_default = {"data_version": 1, "loss_weighting": "token", "soft_length_penalty": 0.0}
    assert added.pop("prompt_order") == "shuffled"  # which is newer than both
    assert added.pop("train_vision") is False
    assert added == {name: second[name] for name in added} | not_as_by_default
    assert conflicts(upgraded | {"algorithm": "dapo"}, upgraded, 1, 1) == ["--algorithm is dapo, but was grpo"]


def test_the_first_objective_follows_the_options_that_the_run_had():
    state = stored_state("first-release")
    state["settings"] |= {"clip_range": 0.3, "advantage": "leave_one_out", "kl_coef": 0.0}
    settings = migration.upgraded_checkpoint(state)["settings"]
    assert (settings["clip_range_high"], settings["advantage_scale"], settings["reference"]) == (0.3, "none", True)


def test_a_stored_run_gets_only_settings_that_its_trainer_has():
    assert read_record(FIXTURES / "format-1/ppo")["settings"].keys() <= {s.name for s in fields(coati.PPOConfig)}


@pytest.mark.parametrize(("release", "is_bare"), [("first-release", True), ("second-release", False)])
def test_a_run_keeps_its_kind_of_models_through_later_checkpoints(release, is_bare):
    state = migration.upgraded_checkpoint(stored_state(release))
    assert state["bare_models"] is is_bare and migration.upgraded_checkpoint(state) == state


@pytest.mark.parametrize("release", ["first-release", "second-release"])
def test_a_run_that_held_a_reference_without_a_penalty_keeps_it(release, tmp_path, monkeypatch):
    for name in ("format-1", release) if release == "first-release" else (release,):
        shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    state, folder = stored_state(release), tmp_path / "grpo-run/checkpoints/step-000002"
    state["settings"]["kl_coef"] = state["trainer"]["kl_coef"] = 0.0
    (folder / "state.json").write_text(json.dumps(state))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["crc32"]["state.json"] = zlib.crc32((folder / "state.json").read_bytes())
    (folder / "manifest.json").write_text(json.dumps(manifest))

    train = runpy.run_path("program.py")["train"]
    with pytest.raises(coati.UserError, match="algorithm is cispo, but was grpo"):
        train("grpo", kl_coef=0.0, algorithm="cispo")
    with pytest.raises(coati.UserError, match=r"kl_coef is 0\.05, but was 0\.0"):
        train("grpo")
    result = train("grpo", kl_coef=0.0)
    assert read_record(result.path)["settings"]["reference"] is True and result.metrics[-1]["kl"] != 0


def test_an_ending_that_is_left_out_matches_what_the_releases_stored_for_it():
    def is_alike(stored, **given):
        return ends_alike(settings_of(coati.GRPOConfig(**given).with_defaults()), {"max_kl": 100.0} | stored)

    assert is_alike({"num_episodes": 40}) and not is_alike({"num_episodes": 4})
    in_passes = {"num_episodes": 7, "max_epochs": 2}
    assert is_alike(in_passes, max_epochs=2) and not is_alike(in_passes, max_epochs=3)


def test_no_other_module_knows_of_versions_or_releases():
    """A message may name the flag, and config/data.py declares it."""
    signs = re.compile(r"(?<!--)\b(data|format)_version\b|first_release|(first|second|earlier|older) release", re.I)
    knowing = {str(file.relative_to(ROOT)) for file in (ROOT / "coati").rglob("*.py") if signs.search(file.read_text())}
    assert knowing == {"coati/migration.py", "coati/config/data.py"}
