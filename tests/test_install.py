"""coati runs from outside the checkout. Only its own files are installed; the rest comes from this environment."""

import os
import re
import shutil
import sys

import pytest

from tests.support.runs import PROMPTS, ROOT, run, write_rows


def no_source(folder, names):
    outputs = ["runs", "wandb", "build"] if folder == str(ROOT) else []  # further down, coati/runs is a package
    return shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", *outputs)(folder, names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_ppo(tmp_path, tiny, source):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT, copy, ignore=no_source)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", copy)  # by way of the source distribution
        [package] = (copy / "dist").glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit --no-gpg-sign -m all"):
            run("git", *words.split(), cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    modules = [{file.relative_to(root) for file in root.glob("coati/**/*.py")} for root in (ROOT, site)]
    assert modules[0] == modules[1]  # an editable install would stand in for one that is missing
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import coati; print(coati.__file__)", **options).stdout.startswith(str(site))
    if source == "git":
        run(site / "bin/coati", "ppo", "--num_episodes", 1, "--save_path", "runs/ppo", **options)
    else:
        example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text())[1]
        shutil.copytree(tiny.causal("llama"), tmp_path / "runs/sft")
        shutil.copytree(tiny.classifier("llama"), tmp_path / "runs/reward")
        write_rows(tmp_path / "prompts.jsonl", PROMPTS)
        run(sys.executable, "-c", example.replace("num_episodes=20", "num_episodes=1, max_new_tokens=4"), **options)
    assert (tmp_path / "runs/ppo/model.safetensors").exists()


def test_make_refuses_a_python_that_the_pins_do_not_fit(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.version_info = (3, 10, 0)\n")
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path)}, "check": False}
    done = run("make", "install", f"PYTHON={sys.executable}", **options)
    assert done.returncode and "need Python 3.11" in done.stderr and not (tmp_path / ".venv").exists()
