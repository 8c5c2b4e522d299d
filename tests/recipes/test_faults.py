"""Each thing that can befall a run is made to happen."""

import errno
import json
import os
import resource
import signal
import sys
from dataclasses import replace

import pytest
import torch

import coati
from coati.models import ActorNetwork, CriticNetwork
from coati.rollout import Decoder
from coati.runs import tracker
from coati.strategies import precision
from tests.support.forks import Ranks, on_ranks
from tests.support.runs import ANSWERS, PROMPTS, count_vowels, outcome, read_rows


@pytest.fixture
def sft(tiny, tmp_path):
    settings = {"dataset": ANSWERS, "batch_size": 2, "max_steps": 5, "precision": "fp32", "resume": True}
    return coati.SFTConfig(pretrain=tiny.causal("gpt2"), save_path=tmp_path / "run", **settings)


@pytest.fixture
def ppo(tiny, tmp_path):
    settings = {"prompt_dataset": PROMPTS, "reward_fn": count_vowels, "num_episodes": 2, "max_new_tokens": 4}
    return coati.PPOConfig(
        pretrain=tiny.causal("gpt2"), save_path=tmp_path / "run", experience_batch_size=4, **settings
    )


class At(coati.Callback):
    def __init__(self, step, action, *arguments):
        self.step, self.action, self.arguments = step, action, arguments

    def on_step(self, step, metrics):
        if step == self.step:
            self.action(*self.arguments)


def unbroken(config, tmp_path):
    return outcome(coati.train_sft(replace(config, save_path=tmp_path / "unbroken")).path)


def crash(config, step):
    with pytest.raises(ZeroDivisionError):
        coati.train_sft(config, [At(step, divmod, 1, 0)])


def record(tmp_path):
    return json.loads((tmp_path / "run/run.json").read_text())


def checkpoints(tmp_path):
    return sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())


def signal_the_last_rank(number):
    if os.environ.get("RANK", "1") == "1":
        os.kill(os.getpid(), number)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_after_the_step_and_exits(sft, tmp_path, number, raised):
    former = signal.signal(number, signal.default_int_handler)  # a shell's background job would ignore Ctrl-C
    try:
        with pytest.raises(raised):
            coati.train_sft(sft, [At(2, signal_the_last_rank, number)])
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, former)
    assert (checkpoints(tmp_path), record(tmp_path)["status"]) == (["step-000002"], "interrupted")
    assert outcome(coati.train_sft(sft).path) == unbroken(sft, tmp_path)


def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(sft, tmp_path):
    callbacks = [At(2, signal_the_last_rank, signal.SIGTERM)]
    assert Ranks(2, coati.train_sft, replace(sft, strategy="fsdp"), callbacks).wait() == [143, 143]
    assert checkpoints(tmp_path) == ["step-000002"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5, "seed": 3}, "lr is 0.5, but was 0.005; seed is 3, but was 0"),
        ({"batch_size": 4}, "batch_size times accumulation_steps is 4 over all ranks, but was 2"),
        ({"lora_rank": 2}, "lora_rank is 2, but was 0"),
        ({"dataset": ANSWERS[::-1]}, "the training rows, or their tokens, are not the same"),
        ({"max_steps": 1}, "it is at step 3, but these settings end at 1"),
    ],
)
def test_a_resume_with_conflicting_settings_names_them_and_changes_nothing(sft, tmp_path, change, message):
    crash(replace(sft, save_every=2), 3)
    files = {file: file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    with pytest.raises(coati.UserError, match=message):
        coati.train_sft(replace(sft, **change))
    assert files == {file: file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()}


def test_automatic_choices_are_reused_on_another_machine(sft, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_instructions", lambda name, device: name == "fp32")
    crash(replace(sft, precision="auto", save_every=1, micro_batch_tokens=70), 3)
    monkeypatch.setattr(precision, "has_instructions", lambda name, device: True)
    coati.train_sft(replace(sft, precision="auto"))
    assert [record(tmp_path)["settings"][name] for name in ("precision", "micro_batch_tokens")] == ["fp32", 70]


def test_the_loss_scale_is_restored(sft, tmp_path, monkeypatch):
    monkeypatch.setattr(precision.LossScale, "GROWTH_INTERVAL", 2)
    config = replace(sft, precision="fp16", save_every=1)
    crash(config, 4)
    runs = coati.train_sft(config), coati.train_sft(replace(config, save_path=tmp_path / "unbroken"))
    resumed, wanted = (json.loads((r.path / "checkpoints/step-000005/state.json").read_text()) for r in runs)
    assert resumed["engines"] == wanted["engines"] and wanted["engines"]["model"]["loss_scale"] != 2**14


def test_two_runs_cannot_share_a_folder(sft, tmp_path):
    def second_run():
        with pytest.raises(coati.UserError, match="is in use by another run"):
            coati.train_sft(replace(sft, overwrite=True))

    assert outcome(coati.train_sft(sft, [At(2, second_run)]).path) == unbroken(sft, tmp_path)


def limit_files(size):
    """Past this, writes fail as they do on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def train_and_expect(config, callbacks, error, message):
    with open(os.devnull, "w") as sys.stderr, pytest.raises(error, match=message):  # the limit holds for logs too
        coati.train_sft(config, callbacks)


def start_on_a_full_disk(config):
    limit_files(0)
    train_and_expect(config, [], coati.UserError, "save_path .* cannot be written")


def test_a_folder_that_cannot_be_written_fails_at_the_start(sft, tmp_path):
    on_ranks(1, start_on_a_full_disk, sft)
    assert not (tmp_path / "run").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(sft, tmp_path):
    config = replace(sft, save_every=1, keep_checkpoints=1)
    on_ranks(1, train_and_expect, config, [At(3, limit_files, 20_000)], coati.TrainingError, "Free some disk")
    assert checkpoints(tmp_path) == ["step-000002"]
    assert outcome(coati.train_sft(config).path) == unbroken(sft, tmp_path)


def test_lines_that_met_a_full_disk_are_written_once_there_is_room(sft, tmp_path):
    on_ranks(1, coati.train_sft, sft, [At(2, limit_files, 300), At(4, limit_files, resource.RLIM_INFINITY)])
    assert outcome(tmp_path / "run") == unbroken(sft, tmp_path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tensors-000.safetensors", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
        ("tensors-000.safetensors", lambda data: data[:1000]),
        ("state.json", lambda data: data.replace(b'"step": 3', b'"step": 4')),
        ("manifest.json", lambda data: b""),
    ],
)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_is_used(sft, tmp_path, messages, name, damage):
    crash(config := replace(sft, save_every=1), 3)
    file = tmp_path / "run/checkpoints/step-000003" / name
    file.write_bytes(damage(file.read_bytes()))
    result = coati.train_sft(config)
    assert "step-000003 is damaged" in messages.text and "Resuming after step 2" in messages.text
    assert outcome(result.path) == unbroken(sft, tmp_path)


def test_a_checkpoint_of_a_later_format_is_refused(sft, tmp_path):
    crash(replace(sft, save_every=1), 2)
    (tmp_path / "run/checkpoints/step-000002/manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(coati.UserError, match="from a later coati"):
        coati.train_sft(sft)


def train_with_one_rank_poisoned(config, steps):
    forward, calls = ActorNetwork.forward, iter(range(1, 1000))

    def poisoned(actor, batch):
        """Each step has one real pass. DDP's last is on a dummy row, which is in no group."""
        return forward(actor, batch) * (torch.nan if batch.groups and next(calls) in steps else 1)

    if os.environ["RANK"] == "1":
        ActorNetwork.forward = poisoned
    try:
        coati.train_sft(config)
    except coati.TrainingError:
        sys.exit(7)


def test_a_non_finite_step_on_one_rank_is_skipped_by_all_and_ten_in_a_row_stop_the_run(sft, tmp_path):
    rows = sft.dataset[:10]  # an odd number would leave the second rank without a real pass in an epoch's last step
    config = replace(sft, dataset=rows, strategy="ddp", batch_size=1, max_steps=20)
    assert Ranks(2, train_with_one_rank_poisoned, config, {2, *range(4, 20)}).wait() == [7, 7]
    skipped = [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl") if row["grad_norm"] is None]
    assert skipped == [2, *range(4, 14)] and "10 steps in a row" in record(tmp_path)["stop_reason"]


@pytest.mark.parametrize(
    ("owner", "method", "message"),
    [
        (CriticNetwork, "__init__", "while loading the models .* lora_rank"),
        (Decoder, "run", "while generating .* max_new_tokens"),
        (ActorNetwork, "forward", "while scoring with one row at a time .* max_seq_len"),
        (torch.Tensor, "backward", "while updating .* grad_checkpoint"),
    ],
)
def test_out_of_memory_names_the_stage_and_the_flags(ppo, monkeypatch, owner, method, message):
    monkeypatch.setattr(owner, method, lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(coati.TrainingError, match=f"Out of memory {message}"):
        coati.train_ppo(ppo)


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_tracker_that_fails_does_not_stop_training(sft, monkeypatch, messages, method):
    def fail(*arguments):
        raise OSError(errno.ECONNRESET, "gone")

    monkeypatch.setattr(tracker.TensorBoard, method, fail)
    assert len(coati.train_sft(replace(sft, log_with="tensorboard")).metrics) == 5
    assert messages.text.count("tensorboard failed") == 1


def test_a_resumed_run_goes_on_in_the_same_wandb_run(sft, tmp_path, wandb_runs):
    crash(config := replace(sft, save_every=1, use_wandb=True), 3)
    first = record(tmp_path)["wandb_id"]
    coati.train_sft(config)
    assert {file.name for file in wandb_runs()} == {f"run-{first}.wandb"}


def test_no_secret_reaches_the_runs_files(ppo, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setattr(coati.rewards.RemoteReward, "__call__", lambda self, completions: [0.0] * len(completions))
    coati.train_ppo(replace(ppo, reward_url="http://me:hunter2@127.0.0.1:9/hunter2?key=hunter2", save_every=1))
    assert record(tmp_path)["settings"]["reward_url"] == "http://127.0.0.1:9"
    assert not [file for file in (tmp_path / "run").rglob("*.json*") if b"hunter2" in file.read_bytes()]


def test_a_models_own_code_runs_only_when_asked(sft, tiny, tmp_path):
    folder, mark = tiny.causal("gpt2", n_inner=8), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(coati.UserError, match="pass trust_remote_code"):
        coati.train_sft(replace(sft, pretrain=folder))
    assert not mark.exists()
