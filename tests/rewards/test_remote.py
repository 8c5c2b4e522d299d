"""Every server here is started by its test, on 127.0.0.1."""

import base64
import json
import logging
import math
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

import coati
from coati.batch import Row
from coati.cli import main
from coati.cli.parser import parse
from coati.config.inference import ServeConfig
from coati.data import Conversation, EncodedPrompt, Prompt, Turn
from coati.distributed.world import World
from coati.embedded.tokenizer import built_in_tokenizer
from coati.rewards import RemoteReward, Trajectory, remote
from coati.rewards.waiting import in_event_loop
from coati.tools.serve import open_server
from tests.support.models import plain_classifier
from tests.support.runs import ANSWERS, PROMPTS, read_rows

SECRET = "hunter2"


@pytest.fixture
def running():
    with ExitStack() as stack:

        def start(context):
            server = stack.enter_context(context)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def served():
    with ExitStack() as stack:

        def start(folder, **flags):
            server = stack.enter_context(open_server(ServeConfig(rm_path=folder, port=0, precision="fp32", **flags)))
            stopped = threading.Event()

            async def serve():
                try:
                    await server.serve_forever()
                finally:
                    stopped.set()

            stack.callback(stopped.wait, 60)
            stack.callback(in_event_loop(serve).cancel)
            return server

        yield start


@pytest.fixture
def scripted(running, monkeypatch):
    """A server that gives these answers in turn: a status, one with headers, a body, "drop", "cut" or "stall"."""
    pauses, requests, ended = [], [], threading.Event()
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=pauses.append, time=lambda: 86400))

    def start(*answers):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                answer = answers[len(requests)]
                requests.append((self.path, self.headers["Authorization"], sent))
                if answer == "stall":
                    ended.wait()
                elif isinstance(answer, tuple):
                    self.wfile.write("HTTP/1.0 {}\r\n{}\r\n\r\n".format(*answer).encode())
                elif answer != "drop":
                    status, body = (answer, self.path) if isinstance(answer, int) else (200, answer)
                    head = f"HTTP/1.0 {status} {SECRET}\r\nContent-Length: {len(body) + (answer == 'cut')}"
                    self.wfile.write(f"{head}\r\nLocation: /moved\r\n\r\n{body}".encode())

        port = running(ThreadingTCPServer(("127.0.0.1", 0), Handler)).server_address[1]
        url = f"http://me:{SECRET}%2F@127.0.0.1:{port}/{SECRET}?key={SECRET}"
        return SimpleNamespace(url=url, requests=requests, pauses=pauses)

    yield start
    ended.set()


def ask(url, texts=("a", "b"), timeout=60):
    asked = Conversation((Turn("user", "Hi"),), "plain")
    completions = [
        Trajectory(EncodedPrompt(Prompt(asked, "Hi", {}), asked, [5]), [Row.reply([5], [6])], text) for text in texts
    ]
    return RemoteReward(url, built_in_tokenizer(), World(), timeout, retries=3)(completions)


def post(server, body, path="/get_reward"):
    with closing(HTTPConnection(*server.listener.getsockname())) as connection:
        connection.request("POST", path, body)
        response = connection.getresponse()
        return response.status, None if response.status == 404 else json.load(response)


@pytest.mark.parametrize(("family", "rows"), [("roberta", ANSWERS), ("gpt2", PROMPTS)])
def test_a_served_reward_gives_the_same_run_as_the_model_in_process(ppo, tiny, served, family, rows):
    judge = tiny.classifier(family)
    # A causal judge also starts the critic, which takes its weights.
    critic = {"rm_path": judge, "reward_weights": [0, 1]} if family == "gpt2" else {}
    near, far = (
        ppo(prompt_dataset=rows, rm_path=judge),
        ppo(prompt_dataset=rows, reward_url=served(judge).url, **critic),
    )
    for wanted, got in zip(near.metrics, far.metrics, strict=True):
        assert all(got[key] == value for key, value in wanted.items() if not key.startswith("time/"))
    assert (near.path / "model.safetensors").read_bytes() == (far.path / "model.safetensors").read_bytes()


def test_a_request_is_openrlhfs_and_credentials_go_only_to_the_server(ppo, scripted, messages):
    server = scripted(503, '{"rewards": [1, 2.5], "scores": [0, 0]}')
    rows = [{"prompt": "Hello there", "answer": "#### 4"}, {"prompt": "Thanks"}]
    result = ppo(prompt_dataset=rows, reward_url=server.url, num_episodes=1, experience_batch_size=2)
    path, authorization, sent = server.requests[-1]
    assert path == f"/{SECRET}?key={SECRET}" and base64.b64decode(authorization[6:]).decode() == f"me:{SECRET}/"
    assert dict(zip(sent["prompts"], sent["labels"], strict=True)) == {"Hello there": "#### 4", "Thanks": ""}
    samples = {row["prompt"] + row["completion"]: row["reward"] for row in read_rows(result.path / "samples.jsonl")}
    assert samples == dict(zip(sent["query"], [1, 2.5], strict=True))
    assert "answered 503" in messages.text and SECRET not in messages.text + repr(
        coati.PPOConfig(reward_url=server.url)
    )


def test_a_server_that_stumbles_is_asked_again_after_growing_pauses(scripted):
    server = scripted("drop", 429, "cut", '{"rewards": [3, null]}')
    assert ask(server.url) == [3, None] and server.pauses == [1, 2, 4]


@pytest.mark.parametrize(
    ("headers", "pause"),
    [
        ("Retry-After: 90", 90),
        ("retry-after: 2.5", 2.5),
        ("Retry-After: Fri, 02 Jan 1970 00:01:00 GMT", 60),
        ("Date: Sun, 06 Nov 1994 08:49:00 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:49:37 GMT", 37),
        ("Retry-After: 0", 1),
        ("Retry-After: Thu, 01 Jan 1970 00:00:00 GMT", 1),
        ("Retry-After: Thu, 01 Jan 99999 00:00:00 GMT", 1),
        ("Retry-After: soon", 1),
    ],
)
def test_a_server_gets_the_pause_that_it_asks_for(scripted, headers, pause):
    server = scripted((429, headers), 503, '{"rewards": [3, 4]}')
    assert ask(server.url) == [3, 4] and server.pauses == [pause, 2]


def test_a_pause_of_hours_ends_the_run_unless_the_time_limit_allows_it(scripted):
    server = scripted(*[(503, "Retry-After: 7200")] * 2, '{"rewards": [3, 4]}')
    with pytest.raises(coati.UserError, match=r"asks for a pause of 7200 s.*resume"):
        ask(server.url)
    assert ask(server.url, timeout=7200) == [3, 4] and server.pauses == [7200]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([500] * 4, "answered 500 Internal Server Error, on try 4 of 4"),
        (["stall"] * 4, "silent for 0.1 s.*raise reward_timeout"),
        ([401], "Check the credentials"),
        ([404], "/get_reward"),
        ([307], "answered 307"),
        (['{"rewards": [1]}'], "1 rewards for 2 texts"),
        ([f'{{"rewards": [1, "{SECRET}"]}}'], "reward 2 is a str"),
        (['{"rewards": [true, 1]}'], "reward 1 is a bool"),
        (['{"scores": [1, 2]}'], 'no list named "rewards"'),
        (["[1, 2]"], "not a JSON object"),
        ([f"<html>{SECRET}"], "not JSON"),
    ],
)
def test_a_bad_server_is_explained_without_the_urls_secrets(scripted, messages, answers, message):
    server = scripted(*answers)
    with pytest.raises(coati.UserError, match=rf"^reward_url http://127.0.0.1:\d+ .*{message}") as error:
        ask(server.url, timeout=0.1 if "stall" in answers else 60)
    assert len(server.pauses) == len(answers) - 1
    assert SECRET not in "".join(traceback.format_exception(error.value)) + messages.text


def test_a_port_where_nothing_listens_is_explained(scripted):
    with socket.socket() as held, pytest.raises(coati.UserError, match=r"cannot be reached \(Connection refused"):
        held.bind(("127.0.0.1", 0))
        ask(f"http://127.0.0.1:{held.getsockname()[1]}")


@pytest.mark.parametrize("url", ["me:{}@host", "http://me:{}/x@host", "http://me:1/{}@host", "http://host/ {}"])
def test_a_malformed_url_is_not_quoted(url):
    with pytest.raises(coati.UserError, match="must have the form") as error:
        RemoteReward(url.format(SECRET), None, World(), 1, 0)
    assert SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("word", ["--reward_ulr=http://me:{}@host", "http://me:{}@host"])
def test_a_misplaced_url_is_not_quoted(word):
    with pytest.raises(coati.UserError, match="does not take") as error:
        parse(["ppo", word.format(SECRET)])
    assert SECRET not in str(error.value)


def test_a_plain_query_gets_the_score_of_plain_transformers(tiny, served):
    folder = tiny.classifier("llama")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), plain_classifier(folder)
    end = tokenizer.eos_token
    read_as = {"Thank you": f"Thank you{end}", f"Sorry{end}": f"Sorry{end}", f"Hi{end}\n": f"Hi{end}\n", "": end}
    status, reply = post(served(folder), json.dumps({"query": list(read_as), "prompts": None}))
    with torch.no_grad():
        wanted = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in read_as.values()]
    assert status == 200 and reply["rewards"] == reply["scores"] == pytest.approx(wanted, abs=1e-5)


def test_the_server_refuses_bad_requests_and_goes_on(tiny, served):
    server = served(tiny.classifier("gpt2"), max_request_mb=0.01)
    turn = '{"query": ["a"], "conversations": [{"style": "plain", "messages": [{"role": "user", "content": 1}]}]}'
    for body in ("", b"\xff", "[" * 5000, "[]", '{"query": "a"}', '{"query": [1]}', r'{"query": ["\ud800"]}', turn):
        status, reply = post(server, body)
        assert status == 400 and reply["error"]
    assert post(server, '{"query": []}', "/other")[0] == 404
    assert post(server, '{"query": []}'.ljust(10_000))[0] == 200 and post(server, " " * 10_001)[0] == 413
    with pytest.raises(coati.UserError, match=r"answered 413.*max_request_mb"):
        ask(server.url, ["long " * 10**6])
    assert len(ask(server.url.removesuffix("/get_reward"))) == 2
    taken = ServeConfig(rm_path="any", port=server.listener.getsockname()[1])
    with pytest.raises(coati.UserError, match="Cannot listen on"), open_server(taken):
        pass


def test_the_server_logs_no_url(tiny, served, caplog):
    caplog.set_level(logging.DEBUG)
    server = served(tiny.classifier("gpt2"))
    assert post(server, '{"query": ["a"]}', f"/get_reward?key={SECRET}")[0] == 200
    with socket.create_connection(server.listener.getsockname()) as client:
        client.sendall(f"POST /{SECRET} nonsense\r\n\r\n".encode())
        assert b" 400 " in client.recv(100)
    assert SECRET not in caplog.text


def test_the_server_answers_again_after_its_model_has_failed(tiny, served, monkeypatch):
    server = served(tiny.classifier("gpt2"))
    with monkeypatch.context() as patched:
        patched.setattr(server.reward.engine, "start_infer", lambda rows: 1 / 0)
        assert post(server, '{"query": ["a"]}') == (500, {"error": "ZeroDivisionError (division by zero)"})
    assert post(server, '{"query": ["a"]}')[0] == 200


def test_reasoning_calls_and_tools_reach_the_server_as_they_are():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    asked = Conversation((Turn("user", "Hi"),), "dialogue", ({"name": "add"},), {"enable_thinking": True})
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "1", "name": "add"},
        {"role": "assistant", "content": "One."},
    ]
    sample = Trajectory(
        EncodedPrompt(Prompt(asked, [], {}), asked, [5]), [Row.reply([5], [6])], "One.", messages=messages
    )
    [got] = remote.read_request(body := remote.write_request([sample], built_in_tokenizer()))
    assert json.dumps(got.messages, sort_keys=True) == json.dumps([*asked.messages, *messages], sort_keys=True)
    assert (got.tools, got.template_kwargs) == (asked.tools, asked.template_kwargs)
    for wrong in (body.replace(b"enable_thinking", b"chat_template"), body.replace(b"add", b"a" * 10**6)):
        with pytest.raises(remote.Malformed):
            remote.read_request(wrong)


def test_a_huge_text_is_left_out_or_cut_before_it_is_tokenized(tiny, served, monkeypatch):
    server, text = served(tiny.classifier("gpt2")), "Thank you. " * 1_400_000
    sizes, whole = [], server.reward.codec.whole
    monkeypatch.setattr(server.reward.codec, "whole", lambda item: sizes.append(item.characters) or whole(item))
    status, reply = post(server, json.dumps({"query": [text, "Thank you."]}))
    assert status == 200 and reply["rewards"][0] is None and reply["rewards"][1] is not None
    assert math.isnan(remote.read_reply(json.dumps(reply).encode(), 2)[0])  # which no other reward makes up for
    server.reward.limit = server.reward.limit._replace(cuts=True)
    status, reply = post(server, json.dumps({"query": [text, text[:5500]]}))
    assert status == 200 and max(sizes) < 10**6
    assert reply["rewards"][0] == pytest.approx(reply["rewards"][1], abs=1e-6)  # one borrows the other's prefix


def test_coati_serve_prints_its_url_answers_on_loopback_and_ends_at_ctrl_c(tiny):
    command = [sys.executable, "-m", "coati", "serve", f"--rm_path={tiny.classifier('gpt2')}", "--port=0"]
    heeds_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heeds_ctrl_c) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:") and len(ask(url)) == 2
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_coati_serve_names_its_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    for name in [name for name in sys.modules if name.startswith(("coati.tools.serve", "coati.endpoint.server"))]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--rm_path=any"])
    assert 'pip install ".[serve]"' in capsys.readouterr().err
