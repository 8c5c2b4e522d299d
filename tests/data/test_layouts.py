"""Rows in the layouts of other tools and public data sets. The examples are model-written."""

import pytest

import coati
from coati import UserError
from coati.data import as_pairs, as_prompt, as_texts
from tests.support.files import lines, parquet, read, saved, table, texts


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def pairs(dataset, **flags):
    """What is said before the answers, then the chosen and the rejected one."""
    sides = ([[turn.content for turn in side.turns] for side in pair] for pair in read(dataset, as_pairs, **flags))
    return [[*chosen, rejected[-1]] for chosen, rejected in sides if chosen[:-1] == rejected[:-1]]


def trained(dataset, **flags):
    return [[turn.content for turn in row.turns if turn.is_trained] for row in read(dataset, **flags)]


VERL = {"prompt": [user("Twice 6?")], "reward_model": {"style": "rule", "ground_truth": "12"}, "ability": "math"}


def test_verl_s_ground_truth_is_the_answer(tmp_path):
    path = saved(tmp_path / "a.parquet", parquet([VERL]))
    others = {"reward_model": VERL["reward_model"], "ability": "math"}
    assert read(path, as_prompt)[0].columns == {**others, "answer": "12"}
    assert read(path, as_prompt, data_version=1)[0].columns == others
    assert read([{**VERL, "answer": "own"}], as_prompt)[0].columns["answer"] == "own"
    assert read(path, as_prompt, columns="answer=ability")[0].columns["answer"] == "math"


def test_verl_s_rows_reach_an_answer_check(tmp_path, tiny):
    sizes = {"num_episodes": 1, "max_new_tokens": 2, "experience_batch_size": 2, "group_size": 2}
    paths = {"prompt_dataset": saved(tmp_path / "a.parquet", parquet([VERL])), "save_path": tmp_path / "run"}
    config = coati.GRPOConfig(pretrain=tiny.causal("gpt2"), reward_fn="exact_match", **paths, **sizes)
    assert coati.train_grpo(config).metrics[0]["reward"] == 0  # judged, since a row without an answer has no reward


@pytest.mark.parametrize(
    "columns", [None, "chosen=preferred_output,rejected=non_preferred_output", "prompt=input.messages"]
)
def test_openai_s_preferences(messages, columns):
    request = {"messages": [{"role": "system", "content": "S"}, user("Q")], "tools": [], "parallel_tool_calls": True}
    rows = [{"input": request, "preferred_output": [assistant("A")], "non_preferred_output": [assistant("B")]}]
    assert pairs(rows, columns=columns) == [["S", "Q", "A", "B"]]
    assert texts(rows, columns=columns)[0] == ["S", "Q", "A"]
    assert read(rows, as_prompt, columns=columns)[0].original == request["messages"]
    assert "not used" not in messages.text


def test_openai_s_tools_reach_the_template():
    tool = {"type": "function", "function": {"name": "add"}}
    row = {"input": {"messages": [user("Q")], "tools": [tool]}, "preferred_output": "A", "non_preferred_output": "B"}
    assert [side.tools for side in read([row], as_pairs)[0]] == [(tool,), (tool,)]


@pytest.mark.parametrize(
    "instances",
    [[{"input": "", "output": "A"}, {"input": "two", "output": "B"}], {"input": ["", "two"], "output": ["A", "B"]}],
)
def test_self_instruct_gives_a_row_for_each_instance(instances):
    rows = [{"id": "seed", "instruction": "Do", "instances": instances, "is_classification": False}]
    assert texts(rows) == [["Do", "A"], ["Do\n\ntwo", "B"]]
    assert [prompt.columns["output"] for prompt in read(rows, as_prompt)] == ["A", "B"]
    assert [prompt.original for prompt in read(rows, as_prompt, data_version=1)] == ["Do"]
    with pytest.raises(UserError, match="holds 2 prompts, but scores go by rows"):
        read(rows, as_texts)


def message(text, *replies, **more):
    return {"message_id": text, "text": text, "role": "prompter" if text[0] == "Q" else "assistant", **more} | {
        "replies": list(replies)
    }


TREE = message(
    "Q1",
    message("poor", message("Q2", message("only")), rank=1),
    message("good", message("Q3", message("b", rank=1), message("a", rank=0)), message("Q4"), rank=0),
    message("spam", message("Q5", message("x")), review_result=False),
    message("gone", deleted=True),
)


def flat(node, tree, parent=None):
    cells = {name: node.get(name) for name in ("message_id", "text", "role", "rank", "deleted", "review_result")}
    yield {**cells, "parent_id": parent, "message_tree_id": tree}
    for reply in node["replies"]:
        yield from flat(reply, tree, node["message_id"])


TABLE = [*flat(TREE, "one"), *flat(TREE, "two")]
OPEN_ASSISTANT = {
    "trees.jsonl": lines([{"message_tree_id": name, "prompt": TREE} for name in ("one", "two")]),
    "messages.parquet": parquet(TABLE),
    "messages.csv": table(TABLE),
    "backwards.jsonl": lines(TABLE[::-1]),
}


@pytest.mark.parametrize("name", OPEN_ASSISTANT)
def test_open_assistant_gives_each_question_with_its_ranked_answers(tmp_path, messages, name):
    path = saved(tmp_path / name, OPEN_ASSISTANT[name])
    assert pairs(path) == [["Q1", "good", "poor"], ["Q1", "good", "Q3", "a", "b"]] * 2
    assert list(read(path, as_pairs).origins) == [0, 0, 1, 1]  # so that a tree is held out whole
    assert sorted(texts(path, max_rows=1)) == [["Q1", "good"], ["Q1", "good", "Q3", "a"], ["Q1", "poor", "Q2", "only"]]
    assert sorted(trained(path, max_rows=1)) == [["a"], ["good"], ["only"]]
    assert sorted(prompt.original[-1]["content"] for prompt in read(path, as_prompt, max_rows=1)) == ["Q1", "Q2", "Q3"]
    assert "deleted or failed their review" in messages.text


def test_open_assistant_s_messages_stay_single_where_that_is_asked_for():
    said = [[row["text"]] for row in TABLE]
    assert texts(TABLE, data_version=1) == texts(TABLE, columns="text=text") == said
    assert len(read(TABLE, as_texts)) == len(TABLE)


def test_messages_without_their_parent_are_counted(messages):
    rows = [row for row in flat(TREE, "one") if row["text"] != "good"]
    assert trained(rows) == [["poor"], ["only"]]
    assert "their parent is not beside them" in messages.text


def test_shp_s_label_says_which_comment_won():
    post = {"history": "Q", "human_ref_A": "A", "human_ref_B": "B", "score_A": 3, "score_B": 9}
    rows = [{**post, "labels": 1}, {**post, "labels": "0"}]
    assert pairs(rows) == [["Q", "A", "B"], ["Q", "B", "A"]]
    assert texts(rows) == [["Q", "A"], ["Q", "B"]]
    with pytest.raises(UserError, match="'labels' must hold a number"):
        read([{**post, "labels": None}])


def test_helpsteer_s_ratings_make_pairs_of_neighbours(messages):
    dialogue = "Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\nQ2"
    rated = [("Q1", "a", 1), ("Q1", "b", 4), (dialogue, "c", 3), (dialogue, "d", 0), ("Q3", "e", 2), ("Q3", "f", 2)]
    rows = [{"prompt": prompt, "response": said, "helpfulness": n, "verbosity": 1} for prompt, said, n in rated]
    assert pairs(rows) == [["Q1", "b", "a"], ["Hi", "Hello", "Q2", "c", "d"]]
    assert "no answer is ranked above another" in messages.text
    assert trained(rows) == [[said] for said in "abcdef"]
    assert trained(rows, min_score=3) == [["b"], ["c"]]
    assert len(read(rows, as_texts)) == 6


def test_helpsteer_s_preferences_are_positive_for_the_second_answer():
    second = [{"prompt": "Q", "response_1": "A", "response_2": "B", "preference_strength": n} for n in (-2, 0, 1)]
    third = [{"context": [user("Q")], "response1": "A", "response2": "B", "overall_preference": n} for n in (-2, 0, 1)]
    assert pairs(second) == pairs(third) == [["Q", "A", "B"], ["Q", "B", "A"]]


SAMPLED = [
    {"prompt": "Q1", "completions": ["a", "b", ""], "scores": [0.25, 1.0, -1]},
    {"prompt": [user("Q2")], "completions": ["c", "d", "e"], "scores": [None, 0, 0.5]},
    {"prompt": "Q3", "completions": ["f", "g"], "scores": [None, None]},
]


def test_sampled_and_scored_completions_feed_sft_and_pairs(messages):
    assert texts(SAMPLED) == [["Q1", "b"], ["Q2", "e"]]
    assert pairs(SAMPLED) == [["Q1", "b", "a"], ["Q1", "b", ""], ["Q1", "a", ""], ["Q2", "e", "d"]]
    assert "in 1 rows some answers have a null score" in messages.text
    assert "in 1 rows all answers have a null score" in messages.text


def test_min_score_drops_and_counts_rows_whose_best_answer_is_below_it(messages):
    assert texts(SAMPLED, min_score=0.5) == [["Q1", "b"], ["Q2", "e"]]
    assert "min_score" not in messages.text
    assert texts(SAMPLED, min_score=0.75) == [["Q1", "b"]]
    assert "in 1 rows the best answer scores below --min_score 0.75" in messages.text
    own = [{"prompt": "Q", "answers": [{"text": "a", "score": -2}, {"text": "b", "score": n}]} for n in (-1, 0)]
    assert texts(own, min_score=0) == [["Q", "b"]]


@pytest.mark.parametrize("row", [{"completion": "a"}, {"ranked": ["a", "b"]}, {"answers": ["b", "a"], "ranks": [2, 1]}])
def test_min_score_says_when_it_has_nothing_to_go_by(messages, row):
    assert texts([{"prompt": "Q", **row}], min_score=5) == [["Q", "a"]]
    assert "--min_score keeps them" in messages.text


def test_min_score_is_not_for_pairs(messages):
    assert pairs(SAMPLED, min_score=5) == pairs(SAMPLED)
    assert "--min_score picks rows for SFT" in messages.text
