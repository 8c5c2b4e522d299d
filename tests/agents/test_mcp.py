"""--mcp_server, with real servers on stdio and on loopback."""

import base64
import json
import logging
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import PIL.Image
import psutil
import pytest
from mcp import types
from transformers.utils.chat_template_utils import get_json_schema

import coati
from coati.agents.mcp import McpServer
from coati.agents.mcp.content import value_of
from coati.cli import main
from coati.errors import TrainingError, UserError
from coati.rewards.waiting import Fault
from coati.runs.settings import settings_of
from tests.support.agents import FILE, ROWS, scripted, tuned_callers
from tests.support.forks import on_ranks, run_commands
from tests.support.runs import ROOT, flags, outcome, read_rows, write_rows
from tests.support.tool_file import add, negate
from tests.support.waiting import is_running, wait_for

SERVERS = ROOT / "tests/support/mcp_servers.py"


def python(*arguments):
    return shlex.join(map(str, (sys.executable, *arguments)))


BENCH = python(SERVERS, "bench")


def call(tool, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def results(play, *calls, rows=({},)):
    """What the policy reads after a turn with these calls, for each sample in turn."""
    samples = play(["\n".join(calls) + "</s>", "Done.</s>"], rows)
    return [message["content"] for sample in samples for message in sample.messages if message["role"] == "tool"]


def state(play):
    return json.loads(results(play, call("state"))[0])


def noted_pids(note):
    wait_for(lambda: note.exists() and note.read_text().endswith("\n"), seconds=60)
    return list(map(int, note.read_text().split()))


@pytest.fixture(autouse=True)
def no_server_is_left():
    def servers():
        children = [child for child in psutil.Process().children() if is_running(child.pid)]
        return {child.pid for child in children if str(SERVERS) in child.cmdline()}

    before = servers()
    yield
    assert servers() <= before


@pytest.fixture(scope="module")
def bench():
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for name in ("OPENAI_API_KEY", "HF_TOKEN", "COATI_JUDGE_KEY", "MINE"):
            patch.setenv(name, f"secret of {name}")
        command = f"PLAIN='a b' TOKEN=env:MINE {BENCH} '$(echo x); y' $HOME *"
        play = stack.enter_context(scripted(mcp_server=command, tools=add, max_seq_len=9000))
        patch.undo()
        yield play


@contextmanager
def listening(port=0):
    with subprocess.Popen([sys.executable, SERVERS, "http", str(port)], stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


@pytest.fixture(scope="module")
def host():
    with listening() as port:
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="module")
def paged(tmp_path_factory):
    """The command of a server with the tools of `tool_file`, which it describes as --tools does."""
    schemas = tmp_path_factory.mktemp("mcp") / "schemas.json"
    schemas.write_text(json.dumps([get_json_schema(tool)["function"] for tool in (add, negate)]))
    return python(SERVERS, "paged", schemas)


# Calls.


def test_a_servers_tools_stand_beside_the_users_functions(bench):
    calls = call("multiply", a=6, b=7), call("add", a=6, b=7), call("files.get-name", self="a", name="b")
    assert results(bench, *calls) == ["42", "13", "ab"]
    functions = {schema["function"]["name"]: schema["function"] for schema in bench.player.schemas[""]}
    assert functions["multiply"]["description"] == "Multiply." and functions["refuse"]["description"] == ""
    assert functions["multiply"]["parameters"]["required"] == ["a", "b"]


def test_calls_of_many_samples_run_side_by_side(bench):
    assert results(bench, call("meet", count=256), rows=[{}] * 256) == ["met"] * 256


@pytest.mark.parametrize(
    ("said", "error", "told"),
    [
        (call("refuse"), "exception", "Not today."),
        (call("multiply", a="x", b=1), "exception", "valid integer"),
        (call("divide"), "unknown tool", "The tools are: add, multiply"),
    ],
)
def test_the_policy_reads_a_servers_error_and_goes_on(bench, said, error, told):
    [sample] = bench([said + "</s>", "Sorry.</s>"])
    assert [each.error for each in sample.calls] == [error] and sample.text == "Sorry."
    assert sample.messages[1]["content"].startswith("{'error': ") and told in sample.messages[1]["content"]


def test_a_server_gets_its_own_variables_and_words_and_no_others(bench):
    seen = state(bench)
    assert seen["argv"][2:] == ["$(echo x); y", "$HOME", "*"] and seen["env"]["PLAIN"] == "a b"
    assert {name: value for name, value in seen["env"].items() if "secret" in value} == {"TOKEN": "secret of MINE"}


def test_each_kind_of_content_becomes_text_or_an_image():
    def value(*content, **fields):
        return value_of(types.CallToolResult(content=list(content), **fields))

    data, uri = base64.b64encode(b"pixels").decode(), "file:///a"
    text, image = types.TextContent(text="a"), types.ImageContent(data=data, mime_type="image/png")
    quoted = types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text="b"))
    files = [types.BlobResourceContents(uri=uri, blob=data, mime_type=kind) for kind in ("image/png", "font/ttf")]
    picture, font = (types.EmbeddedResource(resource=file) for file in files)
    assert value(text, quoted, types.ResourceLink(name="a", uri=uri), structured_content={}) == f"a\nb\n{uri}"
    assert value(structured_content={"é": 1}) == '{"é": 1}' and value() == ""
    shown = {"type": "image", "image": b"pixels"}
    assert value(text, quoted, image, picture) == [{"type": "text", "text": "a\nb"}, shown, shown]
    for block in (font, types.AudioContent(data=data, mime_type="audio/wav")):
        with pytest.raises(Fault, match="only text and images"):
            value(text, block)
    with pytest.raises(Fault, match="not valid base64"):
        value(types.ImageContent(data="a", mime_type="image/png"))


def test_a_large_image_arrives_whole_over_stdio_and_http(bench, host, tmp_path):
    picture = PIL.Image.frombytes("RGB", (800, 800), random.Random(0).randbytes(3 * 800 * 800))
    picture.save(path := tmp_path / "noise.png")
    with scripted(mcp_server=f"http://hidden-token@{host}/hidden-path/") as remote:
        for play in (bench, remote):
            [result] = play.player.toolbox(None).run([{"function": {"name": "show", "arguments": {"path": str(path)}}}])
            [image] = result.images
            assert result.text.startswith("Look:") and image.open().tobytes() == picture.tobytes()


# Servers that fail.


def test_a_server_is_started_anew_only_if_it_dies_or_hangs(tmp_path, monkeypatch, messages):
    monkeypatch.setattr("coati.agents.mcp.server.ANSWER_SECONDS", 2.0)
    script = tmp_path / "server.py"
    script.write_text(SERVERS.read_text())
    with scripted(mcp_server=python(script, "bench"), tool_timeout=2, max_seq_len=9000) as play:
        first = state(play)["pid"]
        assert results(play, call("dawdle")) == ["{'error': 'No result in 2 s.'}"]
        wait_for(lambda: state(play)["cancelled"] == 1, seconds=60)
        assert state(play)["pid"] == first and "anew" not in messages.text

        assert results(play, call("crash")) == ["{'error': 'Connection closed'}"]
        assert state(play)["pid"] != first and "is gone" in messages.text and "Out of cheese." in messages.text

        # The check and the new start take longer than --tool_timeout, but the next call is not to blame for that.
        turns = call("freeze", note=str(tmp_path / "pids")), call("multiply", a=2, b=3), "Done."
        [sample] = play([f"{turn}</s>" for turn in turns])
        assert [each.error or each.text for each in sample.calls] == ["time-out", "6"] and "hangs" in messages.text
        assert not any(map(is_running, noted_pids(tmp_path / "pids")))

        with pytest.raises(TrainingError, match=r"cannot be used: .*can't open file"):
            results(play, call("crash", remove=str(script)))


def test_a_server_that_hangs_in_the_last_call_and_cannot_start_again_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("coati.agents.mcp.server.ANSWER_SECONDS", 0.1)
    script = tmp_path / "server.py"
    script.write_text(SERVERS.read_text())
    with scripted(mcp_server=python(script, "bench"), tool_timeout=0.5, max_seq_len=9000) as play:
        script.unlink()
        with pytest.raises(TrainingError, match="can't open file"):
            results(play, call("freeze", note=str(tmp_path / "pids")))


@pytest.mark.parametrize(
    ("address", "told"),
    [
        ("no-such-program --flag", "names no program that can be run"),
        ("localhost:8000/mcp", "a URL that begins with http"),
        ("A=1", "names no program"),
        ("python 'server.py", "Check its quotes"),
        (f"A=env:NOT_SET {BENCH}", "environment variable NOT_SET"),
        ("ws://127.0.0.1/mcp", "must have the form http"),
        ("http://a%0Ab@127.0.0.1/mcp", "no token has"),
        (python("-c", "import no_such_package"), "cannot be used: .*No module named 'no_such_package'"),
    ],
)
def test_a_server_that_cannot_start_is_refused(address, told):
    with ExitStack() as resources, pytest.raises(UserError, match=told):
        McpServer(address, 60, resources)


def test_a_program_that_is_no_server_is_given_up_and_ended(tmp_path, monkeypatch, messages):
    monkeypatch.setattr("coati.agents.mcp.server.START_SECONDS", 1.0)
    command = shlex.join(["sh", "-c", 'echo $$ > "$0"; echo Hello; echo Again; exec sleep 1000', str(tmp_path / "pid")])
    with ExitStack() as resources, pytest.raises(UserError, match="listed no tools within 1 s"):
        McpServer(command, 0.5, resources)
    assert not is_running(*noted_pids(tmp_path / "pid")) and messages.text.count("must not print to stdout") == 1


def test_a_list_of_tools_that_does_not_end_is_refused(paged, monkeypatch):
    monkeypatch.setattr("coati.agents.mcp.server.MOST_PAGES", 1)
    with ExitStack() as resources, pytest.raises(UserError, match="does not end after 1 pages"):
        McpServer(paged, 60, resources)


def test_names_that_clash_are_refused(host):
    class Workshop:
        def reset(self): ...

        def refuse(self) -> str:
            """Refuse."""

    url = f"http://hidden-token@{host}/hidden-path/"
    for settings, told in (
        ({"mcp_server": url, "tools": Workshop().refuse}, "named refuse, in your Python code and in"),
        ({"mcp_server": url, "environment_factory": Workshop}, "named refuse, in your Python code and in"),
        ({"mcp_server": [url, url]}, f"named multiply, in mcp_server http://{host} and in"),
    ):
        with pytest.raises(UserError, match=told), scripted(**settings):
            pass


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(UserError, match=r'pip install "\.\[mcp\]"'), scripted(mcp_server=BENCH):
        pass


@pytest.mark.extra
def test_a_frozen_server_and_its_children_end_when_coati_is_killed(tmp_path):
    program = f"""
from contextlib import ExitStack
from coati.agents.mcp import McpServer
server = McpServer({BENCH!r}, 600, ExitStack())
server.functions["freeze"](dict(note={str(tmp_path / "pids")!r}))
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as process:
        try:
            pids = noted_pids(tmp_path / "pids")
            assert all(map(is_running, pids))
        finally:
            process.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, pids)), seconds=60)


# Over HTTP.


@pytest.mark.parametrize(("user", "path"), [("hidden-token", "hidden-path/"), ("me:hidden%2Fpassword", "hidden-path")])
def test_a_url_is_used_whole_and_only_its_host_is_logged_or_stored(host, caplog, user, path):
    caplog.set_level(logging.INFO)
    url = f"http://{user}@{host}/{path}?key=hidden-query"
    with scripted(mcp_server=url) as play:
        assert results(play, call("multiply", a=6, b=7), call("meet", count=2), call("meet", count=2))[0] == "42"
    config = coati.GRPOConfig(mcp_server=url, tasks=[coati.Task(name="a", mcp_server=[url, f"proxy {url}"])])
    assert host in caplog.text and host in json.dumps(settings_of(config))
    assert "hidden" not in caplog.text + repr(config) + json.dumps(settings_of(config))


def test_a_url_that_is_wrong_is_refused_without_its_secrets(host):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url, told in (
            (f"http://hidden-typo@{host}/hidden-path/", "status 401"),
            (f"http://hidden-token@{host}/hidden-typo", "status 404"),
            (f"http://hidden-token@127.0.0.1:{deaf.getsockname()[1]}/hidden-path/", "ConnectError"),
        ):
            with ExitStack() as resources, pytest.raises(UserError, match=told) as refusal:
                McpServer(url, 60, resources)
            assert "hidden" not in str(refusal.value)


def test_a_run_stops_while_its_server_is_down_and_works_once_it_is_back():
    with ExitStack() as resources:
        with listening() as port:
            play = resources.enter_context(scripted(mcp_server=f"http://hidden-token@127.0.0.1:{port}/hidden-path/"))
        with pytest.raises(TrainingError, match="Check that the server is running"):
            results(play, call("multiply", a=2, b=3))
        with listening(port):
            assert results(play, call("multiply", a=2, b=3)) == ["6"]


# Whole commands.


@pytest.fixture(scope="module")
def same_tools(paged, tmp_path_factory):
    """The same tools from a file and from a server, and the flags for a model that calls them.

    MCP's schemas do not say what a tool returns, so these functions have no return type.
    """
    root = tmp_path_factory.mktemp("same")
    (file := root / "tools.py").write_text(Path(FILE).read_text().replace(" -> int:", ":"))
    with pytest.MonkeyPatch.context() as patch:
        for tool in (add, negate):
            patch.delitem(tool.__annotations__, "return")
        model = flags(pretrain=tuned_callers(root)["qwen2_5"], max_turns=3, max_new_tokens=30, precision="fp32")
    rows = flags(prompt_dataset=write_rows(root / "rows.jsonl", ROWS), reward_fn=f"{FILE}:last_digit")
    ways = {"file": ["--tools", f"{file}:add", f"{file}:negate"], "server": ["--mcp_server", paged]}
    return ways, model, rows


@pytest.mark.parametrize(
    "command", ["grpo", *(pytest.param(name, marks=pytest.mark.extra) for name in ("ppo", "distill"))]
)
def test_training_with_a_server_equals_training_with_the_same_functions(same_tools, tmp_path, command):
    ways, model, rows = same_tools
    usual = [*model, *rows, *flags(num_episodes=2, experience_batch_size=8, lr=1e-3)]
    usual += {"grpo": flags(group_size=2), "ppo": [], "distill": flags(teacher=model[1])}[command]
    for name, tools in ways.items():
        main([command, *usual, *tools, *flags(save_path=tmp_path / name)])
    assert outcome(tmp_path / "server") == outcome(tmp_path / "file")
    first = read_rows(tmp_path / "server/metrics.jsonl")[0]
    assert first["tool_calls"] > first["tool_errors"] > 0 and first["grad_norm"] > 0


@pytest.mark.parametrize(
    "command", ["generate", *(pytest.param(name, marks=pytest.mark.extra) for name in ("eval", "check"))]
)
def test_a_task_with_a_server_equals_one_with_the_same_functions(same_tools, tmp_path, capsys, command):
    ways, model, rows = same_tools
    printed = {}
    for name, (flag, *values) in ways.items():
        (tmp_path / "tasks.yaml").write_text(json.dumps([{"name": "sums", flag.lstrip("-"): values}]))
        output = [] if command == "check" else flags(output=tmp_path / name)
        main([command, *model, *rows, *flags(tasks=tmp_path / "tasks.yaml"), *output])
        text = capsys.readouterr().out
        printed[name] = read_rows(tmp_path / name) if output else re.findall(r"(?m)^.*(?:mean|tool calls).*,", text)
    assert printed["server"] == printed["file"] and "tool" in str(printed["server"])


def test_chat_with_a_server_equals_chat_with_the_same_functions(same_tools, messages):
    ways, model, _ = same_tools
    shown = {}
    for name, tools in ways.items():
        messages.clear()
        main(["chat", *model, *tools, *flags(input="Task 1.", temperature=0)])
        shown[name] = messages.text
    assert shown["server"] == shown["file"] and "Result: " in shown["server"]


@pytest.mark.extra
def test_two_ranks_with_a_server_each_write_the_samples_of_one_process(same_tools, tmp_path):
    ways, model, rows = same_tools
    usual = ["grpo", *model, *rows, *ways["server"], *flags(num_episodes=1, group_size=2)]
    main([*usual, *flags(experience_batch_size=8, save_path=tmp_path / "one")])
    on_ranks(2, run_commands, [[*usual, *flags(experience_batch_size=4, strategy="ddp", save_path=tmp_path / "two")]])
    one, two = ([row["messages"] for row in read_rows(tmp_path / name / "samples.jsonl")] for name in ("one", "two"))
    assert one == two and any(len(messages) > 1 for messages in one)


@pytest.mark.extra
def test_the_manuals_server_works(tmp_path):
    (tmp_path / "server.py").write_text(
        re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/ecosystem.md").read_text())[0]
    )
    with scripted(mcp_server=python(tmp_path / "server.py")) as play:
        assert results(play, call("multiply", a=6, b=7)) == ["42"]
