import json

import pytest
from transformers import AutoConfig

import coati
from coati.cli import main
from coati.config.placement import read_placement
from coati.tools.bench.workload import SHAPES
from tests.support.runs import ROOT

GIB = 2**30


def groups_of(tmp_path, text, has_critic=True, **settings):
    (tmp_path / "a.yaml").write_text(text)
    return read_placement(coati.PPOConfig(placement=tmp_path / "a.yaml", **settings), has_critic)


def test_the_actors_group_is_first_and_takes_what_is_left(tmp_path):
    text = "[{models: critic, gpus: 2}, {models: [reward], gpus: 1}, {models: [actor], nodes: 2, gpus: 8}]"
    assert [group.name for group in groups_of(tmp_path, text)] == ["actor+reference+rollout", "critic", "reward"]
    assert [group.name for group in groups_of(tmp_path, text, False)] == ["actor+reference+rollout", "reward"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "cannot be read"),
        ("actor: 4", "must be a list of groups"),
        ("[{models: [actor], gpu: 1}]", "group 1 must have `models`, and no key but"),
        ("[{models: [policy], gpus: 1}]", "must be some of actor"),
        ("[{models: [[actor]], gpus: 1}]", "must be some of actor"),
        ("[{models: [actor]}]", "needs either `gpus` or `cpu_workers`"),
        ("[{models: [actor], gpus: 0.5}]", "must be whole"),
        ("[{models: [critic], gpus: 2}]", "must name the actor"),
        ("[{models: [actor], gpus: 2}, {models: [actor], gpus: 2}]", "no model twice"),
        ("[{models: [actor], gpus: 2}, {models: [reward, rollout], gpus: 2}]", "rollout must have a group of its own"),
        ("[{models: [actor], gpus: 3}]", "tensor_parallel 2 does not divide"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    with pytest.raises(coati.UserError, match=message):
        groups_of(tmp_path, text, rollout="vllm", tensor_parallel=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 2}, "is for vLLM"),
        ({"rollout_gpus": (1, 1)}, "must be different GPUs"),
        ({"rollout_gpus": (1,), "placement": "a"}, "does not go with"),
        ({"max_restarts": 1, "placement": "a"}, "needs placement, resume and save_path"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(coati.UserError, match=message):
        coati.PPOConfig(**settings)


@pytest.fixture
def plan(tmp_path, capsys):
    AutoConfig.for_model(**SHAPES["llama-7b"], num_labels=1).save_pretrained(tmp_path)

    def planned(*words):
        main(["plan", *map(str, ["--pretrain", tmp_path, "--rm_path", tmp_path, "--gpu_memory", 80, "--json", *words])])
        return json.loads(capsys.readouterr().out)

    return planned


def test_the_plan_counts_each_group_for_itself(plan):
    words = "--strategy", "fsdp", "--rollout", "vllm", "--tensor_parallel", 2
    actor, critic, rollout = plan("--placement", ROOT / "examples/ray/paired.yaml", *words)["groups"].values()
    assert (list(actor["models"]), list(critic["models"])) == (["actor", "reference"], ["critic", "reward"])
    assert list(actor["stages"]) == ["score", "update actor"]
    assert actor["models"]["actor"]["optimizer"] == pytest.approx(8 * 6.738e9 / 8, rel=0.01)
    assert critic["models"]["critic"]["optimizer"] == pytest.approx(8 * 6.607e9 / 4, rel=0.01)
    assert rollout["models"]["rollout"]["weights"] == pytest.approx(2 * 6.738e9 / 2, rel=0.01)
    assert rollout["peak"] == pytest.approx(0.85 * 80 * GIB, rel=0.01)


def test_the_plan_adds_vllms_share_beside_the_trainer(plan):
    words = "--gpus", 8, "--strategy", "fsdp", "--rollout", "vllm", "--grad_checkpoint"
    stage = (facts := plan(*words))["stages"]["generate"]
    assert facts["fits"] and stage["total"] - stage["models"] == pytest.approx(0.3 * 80 * GIB, rel=0.01)
    assert not plan(*words, "--rollout_memory", 0.1)["fits"], "its weights alone are larger"
