"""Replies and scores are checked against plain transformers, and the screen against a terminal emulator."""

import io
import shutil
import sys

import pyte
import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

import coati
from coati.cli import main
from coati.rollout import NativeRollout, Reply, Request, Sampling
from coati.tools.chat import Columns, Stream
from coati.tools.chat.dialogue import Dialogue, Exchange
from tests.support.models import plain_classifier, plain_lm
from tests.support.runs import flags

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'][0] + ':' + m['content'] + eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
NEW_TOKENS = 6
GREEDY = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "precision": "fp32"}


class Terminal(io.StringIO):
    """Keeps what was on the screen after each flush, with what has scrolled away."""

    def __init__(self, columns, lines):
        super().__init__()
        self.screen, self.frames = pyte.HistoryScreen(columns, lines), []
        self.stream = pyte.Stream(self.screen)

    def isatty(self):
        return True

    def write(self, text):
        self.stream.feed(text.replace("\n", "\r\n"))

    def flush(self):
        gone = ["".join(row[x].data for x in range(self.screen.columns)) for row in self.screen.history.top]
        self.frames.append("\n".join(row.rstrip() for row in gone + self.screen.display).rstrip())


@pytest.fixture
def templated(tmp_path):
    def copy(folder, template=TEMPLATE):
        folder = shutil.copytree(folder, tmp_path / folder.name)
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return copy


@pytest.fixture
def talk(monkeypatch, capsys):
    def run(typed, at_terminal=False, **settings):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode("utf-8", "surrogateescape"))))
        sys.stdin.isatty = lambda: at_terminal
        capsys.readouterr()
        main(["chat", *flags(**{"max_new_tokens": NEW_TOKENS, "precision": "fp32"} | settings)])
        return capsys.readouterr()

    return run


@pytest.fixture
def parrot(tiny, monkeypatch):
    """A model that repeats its prompt, and is interrupted by Ctrl-C when that has a !."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.causal("gpt2"))

    def interact(self, requests, sampling, respond, watch):
        [prompt] = [request.prompt for request in requests]
        for end in range(1, len(prompt) + 1):
            watch(0, prompt[:end])
            if "!" in tokenizer.decode(prompt[:end]):
                raise KeyboardInterrupt
        respond(0, Reply(prompt, [], [], ended=False))

    monkeypatch.setattr(NativeRollout, "interact", interact)
    return tiny.causal("gpt2")


def plain_dialogue(folder, messages, system=None):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), plain_lm(folder)
    model.generation_config = GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=2, pad_token_id=1)
    turns = [{"role": "system", "content": system}] if system else []
    for message in messages:
        turns.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        turns.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
    return turns


def replies_of(turns):
    return [turn["content"] for turn in turns if turn["role"] == "assistant"]


@torch.no_grad()
def plain_score(folder, turns):
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, return_tensors="pt")
    return plain_classifier(folder)(**inputs).logits.item()


@pytest.mark.parametrize("family", ["gpt2", "bloom"])  # the fast route and the plain one
def test_a_dialogue_streams_what_transformers_generates_from_the_template(tiny, templated, family):
    folder, messages = templated(tiny.causal(family)), ["My phone", "is hot", "Why?"]
    dialogue = Dialogue(coati.ChatConfig(pretrain=folder, system="Be kind.", **GREEDY))
    shown = []
    replies = [dialogue.say(message, lambda _, text: shown.append(text)).replies[0] for message in messages]
    assert replies == replies_of(plain_dialogue(folder, messages, "Be kind."))
    assert len(shown) == 3 * NEW_TOKENS and len(set(shown)) > NEW_TOKENS
    assert all(replies[index // NEW_TOKENS].startswith(text) for index, text in enumerate(shown))


def test_each_token_is_shown_before_the_next_is_computed_and_none_after_the_end(tiny):
    dialogue = Dialogue(coati.ChatConfig(pretrain=tiny.causal("gpt2"), **GREEDY))
    [rollout], [speaker], events = dialogue.rollouts, dialogue.speakers, []
    tokens = rollout.generate([[5, 6]], [0], speaker.sampling)[0].tokens[:3]
    embeddings = rollout.engine.module.transformer.get_input_embeddings()
    embeddings.register_forward_hook(lambda *_: events.append("forward"))
    stopping = Sampling(NEW_TOKENS, frozenset(tokens[-1:]), temperature=0)

    def stream(shown):
        requests = [Request([5, 6], 0, NEW_TOKENS)]
        rollout.interact(requests, stopping, lambda *_: None, lambda _, so_far: shown.append(so_far))
        return shown

    assert stream(events) == ["forward", tokens[:1], "forward", tokens[:2], "forward", tokens]
    rollout.graphs.enabled, rollout.graphs._record = True, lambda step: step  # decodes past the end
    assert stream([])[-1] == tokens


def test_two_models_keep_their_own_replies_and_get_the_classifiers_scores(tiny, templated):
    first, second, judge = map(templated, (tiny.causal("gpt2"), tiny.causal("llama"), tiny.classifier("opt")))
    dialogue = Dialogue(coati.ChatConfig(pretrain=first, compare=second, rm_path=judge, **GREEDY))
    dialogue.say("My phone")
    last = dialogue.say("is hot")
    wanted = [plain_dialogue(folder, ["My phone", "is hot"]) for folder in (first, second)]
    assert last.replies == [turns[-1]["content"] for turns in wanted]
    assert last.scores == pytest.approx([plain_score(judge, turns) for turns in wanted], abs=1e-4)


def test_with_input_a_score_goes_to_stderr_unless_two_models_are_compared(tiny, templated, talk):
    model, judge = templated(tiny.causal("gpt2")), templated(tiny.classifier("gpt2"))
    turns, settings = plain_dialogue(model, ["Hi"]), {"pretrain": model, "rm_path": judge, "input": "Hi", **GREEDY}
    score, said = f"{plain_score(judge, turns):.3f}", talk("", **settings)
    assert said.out == turns[-1]["content"] + "\n" and f"Reward: {score}" in said.err
    assert talk("", compare=model, **settings).out.split()[-5:] == ["[reward", f"{score}]", "|", "[reward", f"{score}]"]


def test_the_first_reply_is_that_of_input_and_a_retry_is_another(tiny, talk):
    settings = {"pretrain": tiny.causal("llama"), "top_k": 20, "seed": 3}
    alone = talk("", input="My phone", **settings).out
    both = talk("My phone\n/retry\n", **settings).out
    assert both.startswith(alone) and both.removeprefix(alone) not in ("", alone)


def test_what_is_typed_reaches_a_model_without_a_template_line_by_line(parrot, talk):
    said = talk("/retry\na\r\n\nb\\\nc\n/retry\n/nwe\n/new\n/tmp is é\udcff\n/quit\nunread\n", pretrain=parrot)
    assert said.out == "a\n" + "aa\nb\nc\n" * 2 + "/tmp is é\ufffd\n"
    assert "no reply to draw again" in said.err and said.err.count("/new starts afresh") == 1


def test_ctrl_c_drops_one_exchange_at_a_terminal_and_ends_a_pipe(parrot, talk):
    assert talk("a\nb! c\nd\n", at_terminal=True, pretrain=parrot).out == ">>> a\n>>> aa\nb!\n>>> aa\nd\n>>> \n"
    with pytest.raises(SystemExit, match="130"):
        talk("b!\nd\n", pretrain=parrot)


def test_a_long_dialogue_loses_its_oldest_text_but_not_its_system_prompt(parrot, templated, messages):
    dialogue = Dialogue(coati.ChatConfig(pretrain=templated(parrot), system="Be kind.", max_new_tokens=70))
    for word in ("first", "second", "third", "fourth", "fifth"):
        [heard] = dialogue.say(word, lambda *_: None).replies
    assert heard.startswith("s:Be kind.") and heard.endswith("u:fiftha:") and messages.text.count("oldest ex") == 1


def test_columns_grow_in_place_and_leave_one_table_even_past_the_screens_end(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal(31, 6))
    for name, value in {"COLUMNS": "31", "LINES": "6", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    replies, view = ["one two three four\n\nfive \x1b[2J", "漢字" * 8], Columns(["sft", "ppo"])
    print(">>> hello")
    for number, reply in enumerate(replies):
        for end in range(len(reply)):
            view.show(number, reply[: end + 1])
    view.finish(Exchange("hello", replies, [1, -2.5]))
    assert terminal.frames[2].endswith("\none            |")
    assert terminal.frames[-1].splitlines() == [
        ">>> hello",
        "sft            | ppo",
        "-------------  | -------------",
        "one two three  | 漢字漢字漢字漢",
        "four           | 字漢字漢字漢",
        "               | 字漢字",
        "five \ufffd[2J      |",
        "[reward        | [reward",
        "1.000]         | -2.500]",
    ]


def test_a_reply_cannot_drive_the_terminal(capsys):
    view, reply = Stream(), "a\x1b]0;title\x07\tb\r\n\x9b2J"
    view.show(0, reply[:4])
    view.finish(Exchange("", [reply], [0.5]))
    assert capsys.readouterr().out == "a\ufffd]0;title\ufffd\tb\n\ufffd2J\n[reward 0.500]\n"


def test_a_loaded_model_replies_as_its_folder_does(tiny):
    folder = tiny.causal("gpt2")
    by_name, loaded = (coati.ChatConfig(pretrain=model, input="Hi", **GREEDY) for model in (folder, plain_lm(folder)))
    assert coati.chat(loaded) == coati.chat(by_name) != ""


def test_with_input_a_terminal_gets_no_escape_code_and_a_pipe_the_exact_reply(tiny, talk, monkeypatch):
    monkeypatch.setattr(Dialogue, "say", lambda self, message: Exchange(message, ["a\x1b[2J"], []))
    for at_terminal, shown in ((False, "a\x1b[2J\n"), (True, "a\ufffd[2J\n")):
        monkeypatch.setattr(sys.stdout, "isatty", lambda answer=at_terminal: answer)
        assert talk("", pretrain=tiny.causal("gpt2"), input="Hi").out == shown


def test_mistakes_are_named_before_the_first_message(tiny, templated, talk, capsys):
    strict = templated(tiny.causal("gpt2"), "{{ raise_exception('No system role') }}")
    for settings, message in (
        ({"compare": "./missing"}, "--compare ./missing"),
        ({"rm_path": tiny.causal("llama")}, "has no trained head"),
        ({"rm_label": "good"}, "Give --rm_path"),
        ({"pretrain": strict, "system": "Hi"}, "No system role. Leave out --system"),
        ({"max_new_tokens": 130}, "with room for a prompt"),
        ({"input": "Hi. " * 130}, "--input does not fit in the model's context of 130 tokens"),
    ):
        with pytest.raises(SystemExit, match="2"):
            talk("", **{"pretrain": tiny.causal("gpt2")} | settings)
        assert message in capsys.readouterr().err
    with pytest.raises(coati.UserError, match="give it `input`"):
        coati.chat(coati.ChatConfig(pretrain=strict))
