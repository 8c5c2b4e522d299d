"""The data flags, as the trainers and `score` see them."""

import pytest

import coati
from coati.data.splits import pair_rows
from tests.support.files import lines, saved, workbook


def asked(pairs):
    return {pair.chosen.turns[0].content for pair in pairs}


def test_the_pairs_of_one_ranked_list_are_held_out_together():
    rows = [{"prompt": str(number), "ranked": ["a", "b", "c"]} for number in range(200)]
    train, held_out = pair_rows(coati.RewardConfig(dataset=rows))
    assert (len(train), len(held_out)) == (3 * 190, 3 * 10) and not asked(train) & asked(held_out)


@pytest.mark.parametrize(("split", "wanted"), [(None, [{"train"}, {"test"}]), ("test", [{"test"}, set()])])
def test_a_split_that_is_trained_on_is_not_held_out(tmp_path, split, wanted):
    for name in ("train", "test"):
        saved(tmp_path / f"{name}.csv", f"prompt,chosen,rejected\n{name},a,b")
    assert list(map(asked, pair_rows(coati.DPOConfig(dataset=tmp_path, split=split)))) == wanted


def test_a_workbook_s_other_columns_reach_the_reward_function(tmp_path, tiny):
    seen = set()

    def reward(prompts, completions, Solution):
        seen.update(zip(prompts, Solution, strict=True))
        return list(map(len, completions))

    sheet = [["Task", "Solution"], ["", "dropped"], ["Bond?", "007"], ["Null?", "None"]]
    data = {"prompt_dataset": saved(tmp_path / "a.xlsx", workbook(rows=sheet)), "columns": "prompt=task"}
    sizes = {"num_episodes": 1, "max_new_tokens": 2, "experience_batch_size": 4, "group_size": 2}
    model = {"pretrain": tiny.causal("gpt2"), "save_path": tmp_path / "run"}
    coati.train_grpo(coati.GRPOConfig(reward_fn=reward, **data, **sizes, **model))
    assert seen == {("Bond?", "007"), ("Null?", "None")}


def test_scores_stay_in_line_with_their_rows(tmp_path, tiny):
    def score(rows, **flags):
        path = saved(tmp_path / "a.jsonl", lines(rows))
        return coati.score(coati.ScoreConfig(rm_path=tiny.classifier("gpt2"), dataset=path, **flags))

    one, two = (result["score"] for result in score([{"text": "one"}, {"text": "two"}]))
    rows = [{"txt": "bad"}, {"chosen": "two", "rejected": "one"}, {"messages": []}, {"ranked": ["one", "two"]}]
    wanted = [{}, {"chosen_score": two, "rejected_score": one}, {}, {"score_1": one, "score_2": two}]
    assert score(rows, skip_bad_rows=True, batch_size=1) == [pytest.approx(result, abs=1e-5) for result in wanted]
    with pytest.raises(coati.UserError, match="line 2: there is no text to score"):
        score(rows[1:])
