"""Weights stay in their files until a strategy asks for them, and exports are written a block at a time."""

import json
import os

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close

from coati.deferred import Deferred, read
from coati.errors import UserError
from coati.models import ActorNetwork, CriticNetwork, Source, Tuning, export, weight_files
from coati.models.towers import restore_towers
from tests.support import families

ALWAYS = ("llama", "qwen3_moe", "qwen3_5_mm", "gemma3_mm", "gpt_oss")
NAMES = [pytest.param(name, marks=() if name in ALWAYS else pytest.mark.extra) for name in families.FAMILIES]


def loaded(module):
    """The names of the weights that hold their values."""
    return {name for name, weight in module.named_parameters() if not isinstance(weight, Deferred)}


def values(module):
    return {name: read(tensor) for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("name", NAMES)
def test_building_a_network_reads_no_weight_for_good(name, tmp_path):
    source = Source.open(families.build(name, tmp_path), "--pretrain")
    assert loaded(CriticNetwork(source)) == {"value_head.weight", "value_head.bias"}
    assert all("lora_" in key for key in loaded(ActorNetwork(source, Tuning(lora_rank=2))))
    actor = ActorNetwork(source)
    restore_towers(actor.transformer)
    assert not loaded(actor)
    assert_close(values(actor.transformer), dict(families.plain(name, tmp_path).state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_an_export_has_the_files_of_save_pretrained_and_keeps_no_weight(name, tmp_path):
    start = families.build(name, tmp_path / "start")
    fresh, plain = ActorNetwork(Source.open(start, "--pretrain")), families.plain(name, start)
    trained = {key: plain.get_parameter(key[6:]).data.add_(1) for key, _ in fresh.named_parameters()}
    export(fresh, trained, tmp_path / "ours")
    plain.save_pretrained(tmp_path / "plain")
    ours, wanted = (load_file(tmp_path / folder / "model.safetensors") for folder in ("ours", "plain"))
    assert_close(ours, wanted, atol=0, rtol=0)
    assert not loaded(fresh)


def test_trained_weights_are_taken_only_as_they_are_written(tmp_path, monkeypatch):
    fresh = ActorNetwork(Source.open(families.build("llama", tmp_path / "start", num_hidden_layers=4), "--pretrain"))
    taken, ahead, write = [], [], weight_files._write

    def counted(tensors):
        for written, item in enumerate(tensors):
            ahead.append(len(taken) - written)
            yield item

    monkeypatch.setattr(weight_files, "_write", lambda shapes, tensors, to: write(shapes, counted(tensors), to))
    trained = ((taken.append(name) or name, torch.zeros(weight.shape)) for name, weight in fresh.named_parameters())
    export(fresh, trained, tmp_path / "export")
    assert max(ahead) == len(list(fresh.backbone.layers[0].parameters())) < len(taken) / 4


def test_an_adapter_is_merged_as_its_base_is_read(tmp_path):
    start = families.build("qwen2", tmp_path / "start")
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    (adapted := get_peft_model(families.plain("qwen2", start), config)).save_pretrained(tmp_path / "adapter")
    actor = ActorNetwork(Source.open(tmp_path / "adapter", "--pretrain"))
    assert not loaded(actor)
    assert_close(values(actor.transformer), dict(adapted.merge_and_unload().state_dict()), atol=0, rtol=0)


def test_a_large_export_is_split_into_files_that_both_readers_take(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "LARGEST_FILE", 20_000)
    start, folder = families.build("qwen3_moe", tmp_path / "start"), tmp_path / "export"
    export(ActorNetwork(Source.open(start, "--pretrain")), {}, folder, torch.bfloat16)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3 and not (folder / "model.safetensors").exists()
    wanted = dict(families.plain("qwen3_moe", start).state_dict())
    assert_close(dict(families.plain("qwen3_moe", folder).state_dict()), wanted, atol=0, rtol=0)
    assert_close(values(Source.open(folder, "--pretrain").load()), wanted, atol=0, rtol=0)


def test_pickled_weights_and_a_loaded_model_are_deferred_too(tmp_path):
    plain = families.plain("llama", families.build("llama", tmp_path))
    (tmp_path / "model.safetensors").unlink()
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    for given in (tmp_path, plain):
        model = Source.of(given, None, "--pretrain").load()
        assert not loaded(model)
        assert_close(values(model), dict(plain.state_dict()), atol=0, rtol=0)
        model.lm_head.weight.data.zero_()
        assert plain.lm_head.weight.any()


def test_a_file_that_changes_before_it_is_read_is_refused(tmp_path):
    model = Source.open(families.build("llama", tmp_path), "--pretrain").load()
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(UserError, match="has changed while it was being read"):
        read(model.lm_head.weight)
