"""`coati plan` as users meet it, on folders that hold only a config."""

import json
from dataclasses import replace

import pytest

import coati
from coati.cli import main
from coati.models import ActorNetwork, CriticNetwork, RewardNetwork, Source, Tuning
from coati.planner import host, jobs
from coati.planner.shape import PlannedModel
from coati.prefixes import PrefixTree
from coati.tools.bench.workload import SHAPES
from coati.tools.plan import text_of
from tests.support.models import CAUSAL, CLASSIFIERS
from tests.support.runs import ANSWERS, ROOT

GIB = 2**30
LLAMA_7B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
PARAMETERS = 6_738_415_616
SHORT = "--max_input_len 512 --max_new_tokens 128"


@pytest.fixture
def folder(tmp_path):
    def write(name, **config):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return tmp_path / name

    return write


@pytest.fixture
def large(folder):
    return folder("7b", **LLAMA_7B)


@pytest.fixture
def plan(capsys):
    def run(line, as_json=True):
        main(["plan", *line.split(), *["--json"] * as_json])
        return json.loads(capsys.readouterr().out) if as_json else capsys.readouterr().out

    return run


def test_7b_models_on_two_48_gib_cards_and_each_cure_does_fit(plan, large):
    line = f"--pretrain {large} --rm_path {large} --gpus 2 --gpu_memory 48 {SHORT}"
    answer = plan(line)
    assert answer["fits"] is False and list(answer["models"]) == ["actor", "critic", "reference", "reward"]
    assert answer["models"]["actor"]["optimizer"] == 8 * PARAMETERS
    assert answer["models"]["reference"]["weights"] == pytest.approx(2 * PARAMETERS, rel=1e-6)
    assert text_of(answer) in (ROOT / "docs/plan.md").read_text()
    exact, adapted = answer["cures"]
    assert "--offload" in exact["flags"] and "--lora_rank" not in exact["flags"] and "--offload" not in adapted["flags"]
    for cure in answer["cures"]:
        cured = plan(f"ppo {line} {' '.join(cure['flags'])}")
        assert cured["fits"] and cured["peak"] == cure["peak"] < 48 * GIB
    assert list(cured["models"]) == ["actor", "critic", "reward"]


def test_a_cure_changes_no_more_than_it_must(plan, large):
    line = f"sft --pretrain {large} --gpus 8"
    assert [cure["flags"] for cure in plan(f"{line} --gpu_memory 80")["cures"]] == [["--strategy", "fsdp"]]
    assert plan(f"{line} --gpu_memory 400")["cures"] == []
    assert "No flags make it fit" in plan("sft --gpu_memory 1", as_json=False)
    assert plan(line)["fits"] is None and "give --gpu_memory" in plan(line, as_json=False)


@pytest.mark.parametrize(
    ("flags", "stage", "part"),
    [
        ("--grad_checkpoint", "update actor", "total"),
        ("--micro_batch_tokens 640", "update actor", "total"),
        ("--offload", "update actor", "models"),
        ("--frozen_models shard", "score", "models"),
        ("--frozen_models offload", "update critic", "models"),
        ("--rm_quantize 8bit", "score", "models"),
        ("--generation sharded", "generate", "copies"),
        ("--max_new_tokens 8", "generate", "cache"),
    ],
)
def test_a_flag_saves_where_it_should(plan, folder, flags, stage, part):
    model = folder("model", **LLAMA_7B | {"num_hidden_layers": 6})
    line = f"--pretrain {model} --rm_path {model} --gpus 4 --strategy fsdp"
    assert plan(f"{line} {flags}")["stages"][stage][part] < plan(line)["stages"][stage][part]


def test_the_critic_starts_from_the_reward_model_only_if_it_can(plan, folder):
    actor = folder("actor", model_type="gpt2", n_layer=4)
    judges = folder("same", model_type="gpt2", n_layer=2), folder("encoder", model_type="roberta", num_hidden_layers=1)
    same, encoder = (plan(f"--pretrain {actor} --rm_path {judge}")["models"] for judge in judges)
    assert same["critic"]["parameters"] == pytest.approx(same["reward"]["parameters"], rel=1e-4)
    assert encoder["critic"]["parameters"] == pytest.approx(encoder["actor"]["parameters"], rel=1e-4)
    several = plan(f"grpo --pretrain {actor} --rm_path {judges[0]} {judges[1]}")
    assert list(several["models"]) == ["actor", "reference", "reward 1", "reward 2"]


@pytest.mark.parametrize(
    ("kind", "role", "family"),
    [
        *((ActorNetwork, "actor", family) for family in CAUSAL if family != "mamba"),
        *((CriticNetwork, "critic", family) for family in ("gpt2", "opt")),
        *((RewardNetwork, "scorer", family) for family in CLASSIFIERS),
    ],
)
def test_a_twin_has_the_weights_of_the_real_model(tiny, kind, role, family):
    source = Source.open(tiny.classifier(family) if role == "scorer" else tiny.causal(family), "--pretrain")
    source = source.as_classifier() if role == "scorer" else source
    real = list(kind(source, Tuning(lora_rank=2)).parameters())
    twin = PlannedModel("", source, role, trained=True).shape(2, None).weights
    assert twin.tensors == tuple(weight.numel() for weight in real if weight.requires_grad)
    assert twin.frozen == sum(weight.numel() for weight in real if not weight.requires_grad)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sft --gpus 0", "--gpus is 0"),
        ("sft --num_episodes 3", "`coati plan sft` does not take --num_episodes"),
        ("sft --pretrain ./nowhere", "no such folder"),
        ("sft --strategy zero", "--strategy 'zero' is unknown"),
        ("sft --strategy colossalai_gemini --precision fp32", "has no fp32"),
        ("sft --strategy fsdp --lora_rank 2 --quantize 4bit", "cannot split quantized weights"),
        ("dpo --model gpt2 --max_len 5000", "has a context of 1024"),
        ("grpo --pretrain mamba", "GRPO needs a reward"),
        ("sft --pretrain mamba --lora_rank 2", "cannot add LoRA"),
    ],
)
def test_flags_that_training_would_refuse_are_refused(line, words, folder, capsys, monkeypatch):
    monkeypatch.chdir(folder("mamba", model_type="mamba", num_hidden_layers=1).parent)
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *line.split()])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("shape", "gib"), [("llama-1b", 12), ("llama-7b", 48)])
def test_ppo_with_lora_fits_by_default_in_the_largest_passes_that_do(plan, folder, shape, gib):
    model = folder("model", **SHAPES[shape])
    line = f"--pretrain {model} --rm_path {model} --lora_rank 8 --gpu_memory {gib} {SHORT}"
    answer = plan(line)
    assert answer["fits"] and answer == plan(f"{line} --micro_batch_tokens {answer['flags']['micro_batch_tokens']}")
    assert not plan(f"{line} --micro_batch_tokens {2 * answer['flags']['micro_batch_tokens']}")["fits"]


@pytest.fixture
def train(tiny, tmp_path):
    config = coati.SFTConfig(pretrain=tiny.causal("llama"), dataset=ANSWERS, max_steps=1, precision="fp32")
    return lambda name="run", **flags: coati.train_sft(replace(config, save_path=tmp_path / name, **flags)).metrics


def test_training_warns_only_when_the_plan_says_no(train, messages, monkeypatch):
    assert train("roomy") and "out of memory" not in messages.text
    monkeypatch.setattr(jobs, "device_memory", lambda world: 4 * 2**20)
    assert train(micro_batch_tokens=2048) and "may run out of memory" in messages.text
    assert "It fits with --micro_batch_tokens" in messages.text and "Passes have at most" not in messages.text


def test_an_open_budget_shrinks_to_fit_keeps_the_result_and_is_reused_on_resume(train, messages, monkeypatch, tmp_path):
    passes, forward = [], ActorNetwork.forward

    def count(self, batch):
        passes.append(len(PrefixTree([row.tokens for row in batch.rows], batch.device).tokens))
        return forward(self, batch)

    monkeypatch.setattr(ActorNetwork, "forward", count)
    flags = {"dataset": ANSWERS * 20, "batch_size": 64, "lr_scheduler": "constant", "resume": True, "save_every": 1}
    wanted, largest = train("roomy", **flags, max_steps=2), max(passes)
    passes.clear()
    with monkeypatch.context() as small:
        small.setattr(jobs, "device_memory", lambda world: 4 * 2**20)
        train(**flags)
    got = train(**flags, max_steps=2)
    budget = json.loads((tmp_path / "run/run.json").read_text())["settings"]["micro_batch_tokens"]
    assert max(passes) <= budget < largest and f"at most {budget} tokens" in messages.text
    assert "out of memory" not in messages.text and "Resuming after step 1" in messages.text
    assert [line["loss"] for line in got] == pytest.approx([line["loss"] for line in wanted], rel=1e-5)


@pytest.mark.parametrize(("memory", "place"), [("device_memory", "device"), ("host_memory", "host")])
def test_a_run_that_cannot_fit_is_refused_before_it_loads(train, monkeypatch, tmp_path, memory, place):
    monkeypatch.setattr(jobs, "device_memory", lambda world: GIB)
    monkeypatch.setattr(jobs, memory, lambda *_: 10**5)
    monkeypatch.setattr(Source, "load", None)
    with pytest.raises(coati.UserError, match=f"cannot fit: it needs at least .* on each {place}"):
        train()
    assert not (tmp_path / "run").exists()


def test_host_memory_is_counted_and_decides_among_the_cures(plan, large):
    line = f"--pretrain {large} --rm_path {large} {SHORT} --strategy fsdp"
    assert plan(f"{line} --gpus 8")["host"]["loading"] < 2 * PARAMETERS, "all eight hold less than one bf16 copy"
    assert plan(f"{line} --gpus 16 --rollout vllm")["host"]["vllm"] == 8 * 2 * 2 * PARAMETERS
    offloading = f"{line} --gpus 2 --gpu_memory 48 --offload"
    roomy, small = (plan(f"{offloading} --host_memory {size}") for size in (256, 128))
    assert roomy["host"]["offloaded"] == pytest.approx(2 * 16 * PARAMETERS, rel=0.02)
    assert roomy["fits"] and not small["fits"] and "--lora_rank" in small["cures"][0]["flags"]


def test_the_memory_of_a_container_or_a_slurm_job_counts(tmp_path, monkeypatch):
    for name, limit in {"max": "max", "job": 3 * GIB, "step": 5 * GIB}.items():
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(host, "_limit_files", lambda: [*tmp_path.iterdir(), tmp_path / "missing"])
    assert host.host_memory() == 3 * GIB


def test_open_limits_are_planned_at_a_usual_length_and_given_ones_as_given(plan, folder):
    line = f"--pretrain {folder('long', **LLAMA_7B, max_position_embeddings=131072)}"
    lengths = {"sft": 2048, "sft --max_len 9000": 9000, "grpo --reward_fn final_number": 2048}
    lengths |= {"grpo --reward_fn final_number --max_new_tokens 4096": 1024 + 4096}
    assert {flags: plan(f"{flags} {line}")["row_tokens"] for flags in lengths} == lengths


def test_a_failing_plan_does_not_stop_training(train, monkeypatch):
    monkeypatch.setattr(jobs, "fitted", lambda job, flags: 1 / 0)
    assert len(train()) == 1
