"""Files, paths and text that must not exhaust memory, raise a traceback or drive the terminal."""

import json
import logging
import os
import pty
import re
import resource
import subprocess
import sys
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

import coati
from coati.cli import main
from coati.cli.commands import COMMANDS, Command
from coati.cli.parser import parse
from coati.config.experiments import ReportConfig
from coati.config.options import kind_of
from coati.config.placement import PlacementOptions, read_placement
from coati.distributed.world import World
from coati.runs.console import console
from tests.support.runs import run

ESCAPES = "\x1b]0;title\x07\x9b2J\r"
CONTROLS = re.compile("[\x1b\x07\x9b\r]")
DOUBLING = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 30}]}}\n" for n in range(7))
FILES = {
    "aliases stand for more": DOUBLING,
    "line 3, its aliases": f"a: &a {'x' * 10**5}\nb:\n - [{'*a, ' * 10**5}]",
    "line 1 nests more than 20": "a: " + "[" * 10**5,
    "line 2 nests more than 20": "a: &a\n  b: *a",
    "levels deep": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(5000)),
    "more than 1,000,000 bytes": "#" * 2 * 10**6,
    "line 2 gives `lr` a second time": "lr: 1\nlr: 2",
    "line 1 gives `gpus` a second time": "- {models: actor, gpus: 1, 'gpus': 2}",
}
REFUSER = """
import json, sys
from coati.cli import main
for arguments in json.loads(sys.argv[1]):
    try:
        main(arguments)
    except SystemExit as ending:
        print(ending.code)
"""


def refused(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    said = capsys.readouterr().err
    assert ending.value.code == 2 and said.count("coati: error:") == 1, said
    return said


def test_huge_yaml_and_huge_sweeps_are_refused_in_little_memory_and_time(tmp_path):
    values, commands, wanted = list(range(100)), [["sft", "--config", "/dev/zero"]], ["more than 1,000,000 bytes"]
    sweeps = {
        "more than 10,000 runs": f"command: ppo\nseeds: {values}\ngrid: {{lr: {values}, top_k: {values}}}",
        "bytes together": f"command: ppo\ngrid: {{lr: {values}, top_k: {values}}}\nsettings: {{subset: {'x' * 10**5}}}",
    }
    for number, (message, text) in enumerate((FILES | sweeps).items()):
        (file := tmp_path / f"{number}.yaml").write_text(text)
        for command in [["sweep"], *[["sft", "--config"]] * (message in FILES)]:
            commands.append([*command, str(file)])
            wanted.append(message)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    done = run(sys.executable, "-c", REFUSER, json.dumps(commands), preexec_fn=cap, cwd=tmp_path)
    assert done.stdout.split() == ["2"] * len(commands)
    for message, line in zip(wanted, done.stderr.splitlines(), strict=True):
        assert message in line


@pytest.mark.parametrize("message", FILES)
def test_a_placement_has_the_same_limits(tmp_path, message):
    (file := tmp_path / "a.yaml").write_text(FILES[message])
    with pytest.raises(coati.UserError, match=message):
        read_placement(PlacementOptions(placement=file), has_critic=True)


def test_aliases_work_and_one_flag_in_two_spellings_is_a_repeat(tmp_path, capsys):
    (file := tmp_path / "a.yaml").write_text("lr: &rate 0.5\ncritic_lr: *rate\nsubset: lr")
    assert parse(["ppo", "--config", str(file)])[1] == coati.PPOConfig(lr=0.5, critic_lr=0.5, subset="lr")
    file.write_text("max_len: 8\n--max-len: 9")
    assert "`max_len` a second time" in refused(capsys, "sft", "--config", file)


@pytest.mark.parametrize(
    "path", ["a\0b", "x" * 300, "absent/" + "x" * 300, "d/" * 3000, "loop", "loop/inside"], ids=len
)
def test_a_path_that_cannot_exist_is_refused_by_every_command(tmp_path, monkeypatch, capsys, path):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    named = re.compile(r"\w*(_path|pretrain|dataset)|file|runs|output|plugin|placement|compare|slurm_template")
    for command, (config, *_) in COMMANDS.items():
        needed = {setting.name: "any" for setting in fields(config) if setting.default is MISSING}
        needed |= {"rm_path": "any"} if command in ("chat", "serve") else {}
        needed |= {"prompt_dataset": "any"} if command in ("generate", "eval") else {}
        for setting in fields(config):
            if named.fullmatch(setting.name) and kind_of(setting) is str:
                others = {} if (command, setting.name) == ("serve", "pretrain") else needed  # it serves one model
                Path("flags.yaml").write_text(json.dumps(others | {setting.name: path}))
                assert "cannot exist" in refused(capsys, command, "--config=flags.yaml"), (command, setting.name)
        assert "cannot be read" in refused(capsys, command, "--config", path)
    assert "cannot exist" in refused(capsys, "grpo", "--model=gpt2", f"--reward_fn={path}/f.py:f")


def test_a_path_that_turns_out_impossible_is_a_mistake_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(COMMANDS, "touch", Command(ReportConfig, lambda config: Path(config.runs[0] * 2).touch()))
    monkeypatch.chdir(tmp_path)
    assert "File name too long" in refused(capsys, "touch", "x" * 200)


def test_errors_and_logs_show_no_escape_codes(tmp_path, capsys):
    (file := tmp_path / "a.yaml").write_text(json.dumps({f"key{ESCAPES}": 1}))
    said = [refused(capsys, *command, file) for command in (["sft", "--config"], ["sweep"])]
    with console(World()):
        logging.getLogger("coati.data").warning("A column is named %s.", f"key{ESCAPES}")
    for text in (*said, capsys.readouterr().err):
        assert "key\ufffd]0;title" in text and not CONTROLS.search(text)


def command_in_a_process(body):
    return f"""
import os, signal, sys, threading, time
import coati, coati.cli as cli
from coati.config.experiments import ReportConfig
from coati.distributed.signals import noted_signals
def run(config):
    {body}
cli.COMMANDS["try"], cli.EXIT_SECONDS, sys.argv = cli.commands.Command(ReportConfig, run), 0.1, ["coati", "try", "a"]
cli.main()
"""


def test_a_result_is_exact_in_a_pipe_and_harmless_on_a_terminal_as_a_traceback_is():
    returns, raises = map(command_in_a_process, (f"return {ESCAPES!r}", f"raise ValueError({ESCAPES!r})"))
    assert subprocess.check_output([sys.executable, "-c", returns]).decode() == f"{ESCAPES}\n"
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", returns], stdout=terminal, check=True)
    assert os.read(screen, 100).decode().strip() == "\ufffd]0;title\ufffd\ufffd2J"
    os.close(screen), os.close(terminal)
    said = run(sys.executable, "-c", raises, check=False).stderr
    assert "ValueError: \ufffd]0;title" in said and not CONTROLS.search(said)


def test_a_failure_exits_though_a_thread_hangs():
    body = "threading.Thread(target=time.sleep, args=[600]).start(); raise coati.UserError('late')"
    assert run(sys.executable, "-c", command_in_a_process(body), check=False, timeout=120).returncode == 2


def test_a_process_whose_terminal_has_closed_can_still_print_as_it_saves():
    body = """with noted_signals() as signals:
        print("ready", flush=True)
        while not signals:
            time.sleep(0.01)
        print("saving", file=sys.stderr, flush=True)
        os._exit(100 + signals[0])"""
    screen, terminal = pty.openpty()
    code = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)" + command_in_a_process(body)
    with subprocess.Popen([sys.executable, "-c", code], stdout=terminal, stderr=terminal) as process:
        assert b"ready" in os.read(screen, 100)
        os.close(screen), os.close(terminal)
        process.send_signal(1)
    assert process.returncode == 101
