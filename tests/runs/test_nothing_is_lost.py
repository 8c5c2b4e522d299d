"""However a run ends, its finished steps and any earlier model survive, and a changed input is noticed."""

import json
import os
import shutil
import signal
import sys
from dataclasses import replace
from datetime import date
from itertools import count
from types import SimpleNamespace

import pytest

import coati
from coati.assembly import resolve
from tests.support.forks import Ranks, on_ranks
from tests.support.runs import ANSWERS, PROMPTS, count_vowels, outcome, write_rows


@pytest.fixture
def start(tiny, tmp_path):
    return shutil.copytree(tiny.causal("gpt2"), tmp_path / "start")


@pytest.fixture
def sft(start, tmp_path):
    settings = {"dataset": ANSWERS, "batch_size": 2, "max_steps": 3, "precision": "fp32", "resume": True}
    return coati.SFTConfig(pretrain=start, save_path=tmp_path / "run", **settings)


@pytest.fixture
def ppo(start, tmp_path):
    settings = {"prompt_dataset": PROMPTS, "reward_fn": Flaky(), "num_episodes": 3, "max_new_tokens": 4, "lr": 1e-2}
    settings |= {"experience_batch_size": 4, "train_batch_size": 2, "precision": "fp32", "normalize_rewards": True}
    return coati.PPOConfig(pretrain=start, save_path=tmp_path / "run", resume=True, **settings)


class Flaky:
    """A reward that fails in one of its calls, on the last rank."""

    __name__ = "flaky"

    def __init__(self, fails_in=None):
        self.fails_in, self.calls = fails_in, 0

    def __call__(self, prompts, completions):
        self.calls += 1
        assert self.calls != self.fails_in or os.environ.get("RANK") == "0"
        return count_vowels(prompts, completions)


class At(coati.Callback):
    def __init__(self, step, action, *arguments):
        self.step, self.action, self.arguments = step, action, arguments

    def on_step(self, step, metrics):
        if step == self.step:
            self.action(*self.arguments)


def checkpoints(config):
    return sorted(os.listdir(f"{config.save_path}/checkpoints"))


def assert_resumes_exactly(config, tmp_path):
    unbroken = replace(config, save_path=tmp_path / "unbroken")
    assert outcome(coati.train_ppo(config).path) == outcome(coati.train_ppo(unbroken).path)


@pytest.mark.parametrize(("call", "step"), [(4, 1), (5, 2), (7, 3)], ids=["sampling", "evaluating", "at the end"])
def test_a_reward_that_raises_leaves_a_checkpoint_that_resumes_exactly(ppo, tmp_path, call, step):
    config = replace(ppo, eval_dataset=PROMPTS[:2], eval_every=1)
    with pytest.raises(coati.UserError, match="raised AssertionError"):
        coati.train_ppo(replace(config, reward_fn=Flaky(call)))
    assert checkpoints(config) == [f"step-{step:06d}"]
    assert_resumes_exactly(config, tmp_path)


def test_a_callback_that_raises_in_mid_episode_waits_for_its_end(ppo, tmp_path):
    with pytest.raises(ZeroDivisionError):
        coati.train_ppo(ppo, [At(5, divmod, 1, 0)])
    assert checkpoints(ppo) == ["step-000002"]
    assert_resumes_exactly(ppo, tmp_path)


def test_weights_that_have_moved_in_an_unfinished_episode_are_never_saved_as_the_one_before(ppo, monkeypatch):
    update, calls = coati.trainer.PPOTrainer.update_actor, count(1)
    monkeypatch.setattr(coati.trainer.PPOTrainer, "update_actor", lambda *a: 1 / 0 if next(calls) == 6 else update(*a))
    with pytest.raises(ZeroDivisionError):
        coati.train_ppo(ppo)
    assert not os.path.exists(f"{ppo.save_path}/checkpoints")


def fail_on_one_rank(config):
    with pytest.raises(coati.UserError):
        coati.train_ppo(replace(config, reward_fn=Flaky(2)))
    assert checkpoints(config) == ["step-000001"]
    with pytest.raises((ZeroDivisionError, coati.TrainingError)):
        coati.train_ppo(config, [At(5, divmod, 1, int(os.environ["RANK"]))])


def test_a_failure_on_one_rank_is_saved_by_all(ppo):
    on_ranks(2, fail_on_one_rank, replace(ppo, strategy="fsdp"))
    assert checkpoints(ppo) == ["step-000001", "step-000002"]


def test_after_runaway_kl_a_higher_limit_goes_on_exactly(ppo, tmp_path):
    stopped = coati.train_ppo(replace(ppo, max_kl=0.01))
    assert stopped.stopped and len(stopped.metrics) == 2 and checkpoints(ppo) == ["step-000001"]
    assert_resumes_exactly(ppo, tmp_path)


def hang_up():
    os.kill(os.getpid(), signal.SIGHUP)


def train_until_hung_up(config):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would ignore it
    coati.train_sft(config, [At(2, hang_up)])


def test_a_closed_terminal_saves_and_exits(sft):
    assert Ranks(1, train_until_hung_up, sft).wait() == [129] and checkpoints(sft) == ["step-000002"]


def test_an_overwritten_model_stays_when_the_new_run_fails(sft, tmp_path):
    earlier = outcome(coati.train_sft(sft).path)["model.safetensors"]
    with pytest.raises(ZeroDivisionError):
        coati.train_sft(replace(sft, lr=0.1, overwrite=True, resume=False), [At(2, divmod, 1, 0)])
    assert outcome(tmp_path / "run")["model.safetensors"] == earlier
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"


def test_resume_with_overwrite_never_replaces_a_finished_run_of_other_settings(sft, tmp_path):
    earlier = outcome(coati.train_sft(sft).path)
    with pytest.raises(coati.UserError, match=r"lr is 0\.1, but was"):
        coati.train_sft(replace(sft, lr=0.1, overwrite=True))
    assert outcome(tmp_path / "run") == earlier


def train_again(folder):
    config = coati.SFTConfig(pretrain=folder, dataset=ANSWERS, max_steps=1, save_path=folder.with_name("again"))
    shutil.copy(coati.train_sft(config).path / "model.safetensors", folder)


def test_a_starting_model_that_has_changed_is_refused_by_name_on_a_resume(sft, start):
    with pytest.raises(ZeroDivisionError):
        coati.train_sft(sft, [At(2, divmod, 1, 0)])
    train_again(start)
    with pytest.raises(coati.UserError, match=f"pretrain {start} has changed"):
        coati.train_sft(sft)


def test_a_base_that_changes_during_a_lora_run_is_not_merged_and_the_training_is_kept(sft, start, tmp_path):
    config, original = replace(sft, lora_rank=2), (start / "model.safetensors").read_bytes()
    with pytest.raises(coati.TrainingError, match="has changed"):
        coati.train_sft(config, [At(2, train_again, start)])
    assert not (tmp_path / "run/model.safetensors").exists()
    (start / "model.safetensors").write_bytes(original)
    unbroken = coati.train_sft(replace(config, save_path=tmp_path / "unbroken"))
    assert outcome(coati.train_sft(config).path) == outcome(unbroken.path)


def test_no_input_may_lie_in_the_folder_that_is_replaced(ppo, tmp_path):
    run = coati.train_sft(coati.SFTConfig(model="gpt2", max_steps=1, lora_rank=2, save_path=tmp_path / "run")).path
    adapter = shutil.copytree(run / "adapter", tmp_path / "elsewhere/adapter")
    (run / "reward.py").write_text("def one(prompts, completions):\n    return [1] * len(prompts)\n")
    write_rows(run / "rows-1.jsonl", PROMPTS)
    for inside in ({"pretrain": adapter}, {"reward_fn": f"{run}/reward.py:one"}, {"prompt_dataset": f"{run}/rows-*"}):
        with pytest.raises(coati.UserError, match="is inside save_path"):
            coati.train_ppo(replace(ppo, resume=False, **inside))


def test_an_adapter_that_is_moved_aside_names_its_own_base(tmp_path):
    for seed in (1, 2):
        coati.train_sft(coati.SFTConfig(model="gpt2", max_steps=1, lora_rank=2, seed=seed, save_path=tmp_path / "run"))
    runs = list(tmp_path.iterdir())
    assert len(runs) == 2
    for run in runs:
        named = json.loads((run / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
        assert named == str(run / "base")


def train_and_photograph(config, root, album):
    """Copy `root` before each file operation under it: that is what a kill at that moment would leave."""
    states, is_busy = [], False

    def before(event, arguments):
        nonlocal is_busy
        if is_busy or not event.startswith(("os.re", "os.rm", "os.mk", "os.link", "os.trunc", "shutil.", "open")):
            return
        if event == "open" and not str(arguments[0]).startswith(str(root)):
            return
        is_busy = True
        if (state := sorted((str(p), p.lstat().st_size, p.lstat().st_ino) for p in root.rglob("*"))) not in states[-1:]:
            shutil.copytree(root, album / f"{len(states):04d}")
            states.append(state)
        is_busy = False

    sys.addaudithook(before)
    coati.train_grpo(config)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("resumed", [pytest.param(1, marks=pytest.mark.extra, id="all"), pytest.param(12, id="some")])
def test_a_kill_at_any_file_operation_leaves_a_whole_model_and_a_run_that_resumes(start, tmp_path, overwrite, resumed):
    root, album = tmp_path / "root", tmp_path / "album"
    settings = {"prompt_dataset": PROMPTS[:2], "eval_dataset": PROMPTS[:1], "num_episodes": 2, "max_new_tokens": 2}
    settings |= {"eval_every": 1, "save_every": 1, "keep_checkpoints": 1, "experience_batch_size": 2, "group_size": 2}
    config = coati.GRPOConfig(
        pretrain=start, reward_fn=rising, lr=1e-2, overwrite=overwrite, save_path=root / "run", **settings
    )
    earlier = (coati.train_grpo(replace(config, seed=1)).path / "model.safetensors").read_bytes()
    on_ranks(1, train_and_photograph, config, root, album)
    wanted, new = outcome(root / "run"), (root / "run/model.safetensors").read_bytes()
    photographs = sorted(album.iterdir())
    assert len(photographs) > 60 and new != earlier
    for number, photograph in enumerate(photographs):
        whole = {run: model_in(run) for run in photograph.glob("run*")}
        assert earlier in whole.values() or (overwrite and new in whole.values()), photograph
        record = json.loads((photograph / "run/run.json").read_text())
        is_new = record["settings"]["seed"] == 0
        assert record["status"] != "finished" or whole[photograph / "run"] == (new if is_new else earlier), photograph
        if number % resumed == 0:
            shutil.rmtree(root)
            shutil.copytree(photograph, root)
            assert outcome(coati.train_grpo(replace(config, resume=is_new)).path) == wanted, photograph


def rising(prompts, completions, trainer_state):
    """Each episode's policy is the best so far."""
    return [reward + 10 * trainer_state.global_step for reward in count_vowels(prompts, completions)]


def model_in(folder):
    is_whole = all((folder / name).exists() for name in ("model.safetensors", "config.json", "tokenizer.json"))
    return (folder / "model.safetensors").read_bytes() if is_whole else None


def test_a_template_that_prints_the_date_resumes_on_another_day(sft, start, tmp_path, monkeypatch):
    dated = "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    (start / "chat_template.jinja").write_text(dated + "{% if add_generation_prompt %}assistant:{% endif %}")
    with monkeypatch.context() as earlier, pytest.raises(ZeroDivisionError):
        earlier.setattr(resolve, "date", SimpleNamespace(today=lambda: date(2001, 2, 3)))
        coati.train_sft(sft, [At(2, divmod, 1, 0)])
    then, now = (
        replace(sft, template_date="2001-02-03", save_path=tmp_path / "a"),
        replace(sft, save_path=tmp_path / "b"),
    )
    resumed, wanted, other = (outcome(coati.train_sft(config).path) for config in (sft, then, now))
    assert resumed == wanted != other
