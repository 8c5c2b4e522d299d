import math
from functools import partial
from statistics import fmean

import pytest

import coati
from coati.cli.parser import parse
from tests.support.runs import PROMPTS, count_vowels, read_rows


def first(prompts, completions, value):
    return [value] + [1] * (len(prompts) - 1)


def test_models_and_functions_add_up_by_weight_and_each_is_logged_as_it_scores_alone(ppo, tiny):
    plain, labelled = tiny.classifier("gpt2"), tiny.classifier("roberta", num_labels=3)
    rewards = {
        plain.name: {"rm_path": plain},
        labelled.name: {"rm_path": labelled, "rm_label": "LABEL_1"},
        "count_vowels": {"reward_fn": count_vowels},
    }
    alone = {name: ppo(num_episodes=1, **flags).metrics[0]["reward"] for name, flags in rewards.items()}
    flags = {"rm_path": [plain, labelled], "rm_label": "LABEL_1", "reward_fn": count_vowels}
    [got] = ppo(num_episodes=1, reward_weights=[0.5, -2, 3], **flags).metrics
    assert {name: got[f"reward/{name}"] for name in alone} == pytest.approx(alone)
    assert got["reward"] == pytest.approx(sum(w * r for w, r in zip((0.5, -2, 3), alone.values(), strict=True)))


@pytest.mark.parametrize(
    ("values", "weights", "total"),
    [((None, 2), (5, 3), 6), ((None, None), (1, 1), None), ((math.nan, 2), (1, 1), None), ((math.inf, 2), (0, 1), 2)],
)
def test_none_adds_nothing_but_a_broken_number_leaves_the_sample_out(ppo, values, weights, total):
    functions = [partial(first, value=value) for value in values]
    [got] = ppo(num_episodes=1, reward_fn=functions, reward_weights=weights).metrics
    totals = [sum(weights)] * 3 + ([total] if total else [])
    assert (got["reward"], got["non_finite_samples"]) == (fmean(totals), 4 - len(totals))
    assert (got["reward/first"], got["reward/first_2"]) == (1, 1.25 if total else 1)


def test_flags_yaml_and_python_agree_and_a_lone_value_stays_one(tmp_path):
    (tmp_path / "a.yaml").write_text("reward_fn: [a.py:f, final_number]\nreward_weights: [1, -0.5]\nrm_path: a,b\n")
    wanted = coati.PPOConfig(reward_fn=["a.py:f", "final_number"], reward_weights=[1, -0.5], rm_path="a,b")
    for line in (
        "--reward_fn a.py:f final_number --reward_weights 1 -0.5 --rm_path a,b",
        "--reward_fn a.py:f --reward-fn final_number --reward_weights 1,-0.5 --rm_path=a,b",
        f"--config {tmp_path}/a.yaml",
    ):
        assert parse(["ppo", *line.split()])[1] == wanted
    assert wanted.rm_path == "a,b"


def test_functions_of_one_file_share_one_import_of_it(ppo, tmp_path):
    file = tmp_path / "two.py"
    file.write_text("seen = []\ndef f(p, c):\n seen.append(1)\n return [0] * len(p)\ndef g(p, c): return seen * len(p)")
    assert ppo(num_episodes=1, reward_fn=[f"{file}:f", f"{file}:g"]).metrics[0]["reward/g"] == 1


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: "good", lambda: [1, 2]])
@pytest.mark.parametrize("gather", [list, iter])
def test_a_failing_function_is_named_with_the_sample(ppo, fault, gather):
    odd = PROMPTS[3]["prompt"]

    def picky(prompts, completions):
        return gather(fault() if prompt == odd else 0.0 for prompt in prompts)

    with pytest.raises(coati.UserError) as error:
        ppo(reward_fn=[count_vowels, picky], experience_batch_size=len(PROMPTS))
    assert str(error.value).startswith("reward_fn picky ") and f"for the prompt {odd!r} and" in str(error.value)


def test_a_built_in_check_reads_the_rows_answer(ppo):
    settings = {"num_episodes": 1, "experience_batch_size": len(PROMPTS), "reward_fn": "exact_match"}
    first = ppo(prompt_dataset=[row | {"answer": "never"} for row in PROMPTS], **settings)
    said = {sample["prompt"]: sample["completion"] for sample in read_rows(first.path / "samples.jsonl")}
    answers = [said[row["prompt"]] for row in PROMPTS[:2]] + [None] + ["never"] * 4
    [got] = ppo(prompt_dataset=[r | {"answer": a} for r, a in zip(PROMPTS, answers, strict=True)], **settings).metrics
    assert (first.metrics[0]["reward"], got["reward"], got["non_finite_samples"]) == (0, pytest.approx(2 / 6), 1)
