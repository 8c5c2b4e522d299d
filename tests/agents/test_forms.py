"""Under every real template, the calls that SFT teaches are run, and the model is told of those that are not."""

import pytest

from coati import UserError
from coati.data import Conversation, Turn
from tests.support.agents import scripted
from tests.support.templates import is_readable, trained_turns, trl_template, trl_templates
from tests.support.tool_file import Game, add

ASK = Turn("user", "Hi.")
NAMES = [name for name in trl_templates() if is_readable(name) and not name.endswith("_training")]


def calling(*firsts, reasoning=""):
    functions = [{"name": "add", "arguments": {"a": first, "b": 2}} for first in firsts]
    calls = [{"type": "function", "id": "abcdefghi", "function": function} for function in functions]
    return Turn("assistant", "", reasoning=reasoning, extra={"tool_calls": calls})


def taught(play, turn):
    """The text that SFT trains for this turn."""
    conversation = Conversation((ASK, turn), "dialogue", play.player.schemas[""])
    return trained_turns(play.codec, play.codec.answers(conversation))[0][1]


@pytest.mark.parametrize("name", NAMES)
def test_a_call_runs_a_malformed_one_is_answered_and_each_sampled_token_is_trained(name):
    with scripted(trl_template(name), max_seq_len=9000, tools=add) as play:
        good, answer = taught(play, calling(4321)), taught(play, Turn("assistant", "Done."))
        bad = good.replace("4321", "\\ud800}", 1).replace("arameter", "").replace("arg_value", "")
        turns = [good, bad, good, answer]
        [own] = play(turns)
    assert [call.error or call.text for call in own.calls] == ["4323", "malformed", "4323"]
    assert own.ended and own.answer == "Done."
    trained = trained_turns(play.codec, own.rows)
    contexts = [play.codec.tokenizer.decode(context) for context, _ in trained]
    assert [text for _, text in trained] == turns and "4323" in contexts[1] and "is malformed" in contexts[2]


@pytest.mark.parametrize("name", ["qwen2_5", "gemma4_v10", "mistral_medium_3_5", "deepseekv3_v5", "olmo3_instruct"])
def test_a_good_call_runs_beside_a_malformed_one(name):
    with scripted(trl_template(name), max_seq_len=9000, tools=add) as play:
        both = taught(play, calling(4321, 8765)).replace("8765", "}")
        [own] = play([both, taught(play, Turn("assistant", "Done."))])
    context = play.codec.tokenizer.decode(own.rows[-1].tokens)
    assert [call.error or call.text for call in own.calls] == ["4323", "malformed"]
    assert own.ended and "4323" in context and "is malformed" in context


def test_gpt_oss_goes_on_after_a_thought_a_remark_and_a_call_in_one_turn():
    parts = (
        "analysis<|message|>Hm<|end|>",
        "commentary<|message|>Wait.<|end|>",
        "commentary to=functions.add<|message|>",
    )
    turn = "<|start|>assistant".join(f"<|channel|>{part}" for part in parts) + '{"a":1,"b":2}<|call|>'
    with scripted(trl_template("gptoss"), tools=add) as play:
        [own] = play([turn, "<|channel|>final<|message|>3<|return|>"])
    assert (own.calls[0].text, own.answer, own.ended, len(own.rows)) == ("3", "3", True, 1)
    assert (own.messages[0]["content"], own.messages[0]["reasoning_content"]) == ("Wait.", "Hm")


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "qwen2_5", "deepseek_r1_distill", "gptoss", "gemma4", "mistral_medium_3_5"]
)
def test_a_game_gets_the_move_and_never_the_thought(name):
    moves = []

    class Watched(Game):
        def step(self, reply):
            moves.append(reply)
            return "Again.", 0.0, len(moves) == 2

    with scripted(trl_template(name), max_seq_len=9000, environment=Watched) as play:
        turn = taught(play, Turn("assistant", "12", reasoning="Maybe 3"))
        [own] = play([turn, turn.partition("Maybe 3")[0] + "Maybe 3"], [{"start": 0}])
    assert moves == ["12", ""] and own.answer == "" and "Maybe 3" in own.text


def test_a_run_with_tools_is_refused_if_its_calls_could_not_be_read():
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "RUN {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
    )
    with pytest.raises(UserError, match="cannot be read back"), scripted(template, tools=add):
        pass
    with scripted(template, environment=Game) as play:
        assert play(["1</s>"] * 3, [{"start": 0}])[0].ended
