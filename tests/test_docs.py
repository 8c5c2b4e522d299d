"""The commands, flags and links that the manual shows are true."""

import re
import shlex
from dataclasses import fields

import pytest

from coati.cli.commands import COMMANDS
from coati.cli.parser import parse
from tests.support.runs import ROOT, read_rows

PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SCRIPTS = {"train_sft": "sft", "train_reward_model": "reward", "train_prompts": "ppo", "inference": "chat"}
OTHER_PROGRAMS = {
    "nproc_per_node",
    "nnodes",
    *("outtype", "outfile", "jinja", "temp"),
    *("python", "resolution", "ignore"),
    "config_file",
    "no",
    "job",
    "array",
    "partition",
    "pty",
    "time",
    "cpus",
    "mem",
    "signal",
}


def commands_in(page):
    page = re.sub(r"examples/(\w+)\.py", lambda m: f"coati {SCRIPTS[m[1]]}" if m[1] in SCRIPTS else m[0], page)
    lines = "\n".join(re.findall(r"(?s)```bash\n(.*?)```", page)).replace("\\\n", " ").splitlines()
    for line in lines:
        if found := re.search(r"(?:^|\s|/)coati ([a-z][^|>&]*)", line):
            yield [word for word in shlex.split(found[1], comments=True) if word != "..."]


def test_every_command_is_shown():
    assert {words[0] for page in PAGES.values() for words in commands_in(page)} == {n.split()[0] for n in COMMANDS}


@pytest.mark.parametrize("name", sorted(PAGES))
def test_each_command_parses(name, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "my.yaml").touch()
    monkeypatch.chdir(tmp_path)
    for words in commands_in(PAGES[name]):
        assert parse(words)[0].split()[0] == words[0]


def test_each_flag_exists():
    configs = [command.config for command in COMMANDS.values()]
    known = {setting.name for config in configs for setting in fields(config)} | {"config", "help", "a_b", "a", "list"}
    for script in [*ROOT.glob("examples/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py")]:
        known |= set(re.findall(r'"--(\w+)"', script.read_text()))
    shown = {(name, flag) for name, page in PAGES.items() for flag in re.findall(r"(?<![\w-])--([a-z]\w*)", page)}
    assert not {(name, flag) for name, flag in shown if flag not in known | OTHER_PROGRAMS}


def test_each_link_leads_somewhere_and_the_readme_lists_every_page():
    for name, page in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page):
            path = (ROOT / name).parent / target if target else ROOT / name
            assert path.exists(), (name, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], name
    assert all(f"({name})" in PAGES["README.md"] for name in PAGES.keys() - {"README.md"})


def test_the_hand_written_loop_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)```python\n(.*?)```", PAGES["docs/python.md"])[1], {})
    assert ["best_reward" in line for line in read_rows(tmp_path / "runs/own/metrics.jsonl")] == [True] * 3
