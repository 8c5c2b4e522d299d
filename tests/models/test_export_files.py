"""Other users and other tools can use the files of an export."""

import json
import os
import shutil
import stat

import pytest
from transformers import AutoTokenizer

import coati
from tests.support.runs import ANSWERS, PROMPTS, count_vowels

PIECES = b"stands in for a SentencePiece model"


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_follows_the_umask(tmp_path, umask):
    sizes = {"num_episodes": 1, "experience_batch_size": 2, "max_new_tokens": 2, "lora_rank": 2, "eval_every": 1}
    data = {"prompt_dataset": PROMPTS, "eval_dataset": PROMPTS[:1], "reward_fn": count_vowels}
    former = os.umask(umask)
    try:
        config = coati.PPOConfig(model="gpt2", save_path=tmp_path / "run", need_optim_ckpt=True, **sizes, **data)
        coati.export(coati.ExportConfig(source=coati.train_ppo(config).path, output=tmp_path / "shipped"))
    finally:
        os.umask(former)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("[!.]*")}
    holders = {path.parent.name for path in modes if path.suffix == ".safetensors"}
    assert holders == {"run", "adapter", "base", "best", "critic", "step-000001", "shipped"}
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in modes}


def test_the_sentencepiece_file_and_the_added_tokens_are_handed_on(tiny, tmp_path):
    start = shutil.copytree(tiny.causal("llama"), tmp_path / "start")
    tokenizer = AutoTokenizer.from_pretrained(start)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.add_tokens(["heron"])
    tokenizer.save_pretrained(start)
    (start / "tokenizer.model").write_bytes(PIECES)
    settings = {"dataset": ANSWERS[:2], "lora_rank": 2}
    first = coati.train_sft(coati.SFTConfig(pretrain=start, save_path=tmp_path / "first", **settings)).path
    second = coati.train_sft(coati.SFTConfig(pretrain=first / "adapter", save_path=tmp_path / "second", **settings))
    shipped = coati.export(coati.ExportConfig(source=second.path, output=tmp_path / "shipped"))
    for folder in (first, first / "adapter", second.path, shipped):
        assert (folder / "tokenizer.model").read_bytes() == PIECES
        added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
        for token, is_control in (("<turn>", True), ("heron", False)):
            entry = added[str(tokenizer.convert_tokens_to_ids(token))]
            assert (entry["content"], entry["special"]) == (token, is_control)
        assert AutoTokenizer.from_pretrained(folder).encode("a heron<turn>") == tokenizer.encode("a heron<turn>")


def test_a_tokenizer_from_elsewhere_brings_its_own_sentencepiece_file(tiny, tmp_path):
    start, other = (shutil.copytree(tiny.causal("llama"), tmp_path / name) for name in ("start", "other"))
    (start / "tokenizer.model").write_bytes(b"of the tokenizer that is not used")
    (other / "tokenizer.model").write_bytes(PIECES)
    actor = coati.models.Actor(start, AutoTokenizer.from_pretrained(other))
    strategy = coati.strategies.create_strategy("naive")
    config = coati.SFTConfig(save_path=tmp_path / "run")
    result = coati.trainer.SFTTrainer(strategy, actor, config=config).fit(ANSWERS[:2])
    assert (result.path / "tokenizer.model").read_bytes() == PIECES
