import json

import pytest

import coati
from coati.cli import main
from tests.support.models import plain_lm
from tests.support.runs import ANSWERS, PAIRS, PROMPTS, count_vowels, flags, read_rows, write_rows


def sft(**settings):
    return coati.train_sft(coati.SFTConfig(model="gpt2", dataset=ANSWERS, batch_size=4, **settings))


def test_an_earlier_run_is_moved_aside_whole(tmp_path, messages):
    first = sft(save_path=tmp_path / "model.pt", seed=1)
    sft(save_path=first.path, seed=2)
    [aside] = set(tmp_path.iterdir()) - {first.path}
    assert read_rows(aside / "metrics.jsonl") == first.metrics != read_rows(first.path / "metrics.jsonl")
    assert str(aside) in messages.text and plain_lm(aside)


def test_overwrite_removes_the_earlier_run_and_not_the_users_files(tmp_path):
    sft(save_path=tmp_path, lora_rank=2)
    (tmp_path / "notes.txt").write_text("mine")
    second = sft(save_path=tmp_path, overwrite=True)
    assert read_rows(tmp_path / "metrics.jsonl") == second.metrics
    assert (tmp_path / "notes.txt").read_text() == "mine" and not (tmp_path / "adapter").exists()


def test_the_default_folder_is_fresh_each_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {sft(max_steps=1).path for _ in range(2)}
    assert len(paths) == 2 and all(str(path).startswith("runs/sft-") for path in paths)


def test_what_a_ppo_run_records(tmp_path, wandb_runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sizes = {"num_episodes": 3, "experience_batch_size": 4, "max_new_tokens": 4, "eval_every": 2}
    data = {"prompt_dataset": PROMPTS, "eval_dataset": PROMPTS, "reward_fn": count_vowels}
    coati.train_ppo(
        coati.PPOConfig(model="opt", log_with="tensorboard", use_wandb=True, save_path=tmp_path, **sizes, **data)
    )
    record, metrics = json.loads((tmp_path / "run.json").read_text()), read_rows(tmp_path / "metrics.jsonl")
    assert (record["format_version"], record["status"], record["settings"]["strategy"]) == (1, "finished", "naive")
    assert record["settings"].keys() == coati.PPOConfig.__dataclass_fields__.keys() and "torch" in record["versions"]
    keys = "step lr grad_norm reward kl entropy policy_loss value_loss clip_fraction first_ratio_error response_length"
    for key in (*keys.split(), "eos_rate", "time/generate", "time/score", "time/update", "time/total"):
        assert all(isinstance(line[key], int | float) for line in metrics)
    assert [(line["step"], "eval/reward" in line) for line in metrics] == [(1, False), (2, True), (3, True)]
    samples = read_rows(tmp_path / "samples.jsonl")
    assert [s["reward"] for s in samples] == count_vowels(None, [s["completion"] for s in samples]) and len(
        samples
    ) == 12
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("entropy")] == pytest.approx([line["entropy"] for line in metrics])
    [file] = wandb_runs()
    assert b"first_ratio_error" in file.read_bytes()


def test_score_and_chat_print_only_their_results(tiny, tmp_path, capsys):
    rows = write_rows(
        tmp_path / "rows.jsonl", [PAIRS[0], {"text": "My phone"}, {"prompt": "My", "completion": " phone"}]
    )
    main(["score", *flags(rm_path=tiny.classifier("gpt2"), dataset=rows)])
    pair, text, joined = map(json.loads, capsys.readouterr().out.splitlines())
    assert (
        list(pair) == ["chosen_score", "rejected_score"] and text == pytest.approx(joined) and list(text) == ["score"]
    )
    settings = {"pretrain": tiny.causal("gpt2"), "input": "My phone", "max_new_tokens": 5}
    main(["chat", *flags(**settings)])
    assert capsys.readouterr().out == coati.chat(coati.ChatConfig(**settings)) + "\n"
