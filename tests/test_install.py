"""coati runs from outside the checkout. Only its own files are installed; the rest comes from this environment."""

import os
import shutil
import sys

import pytest

from tests.support.runs import ROOT, run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_ppo(tmp_path, source):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "wandb", "build", "*.egg-info", "__pycache__")
    )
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
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import coati; print(coati.__file__)", **options).stdout.startswith(str(site))
    run(site / "bin/coati", "ppo", "--num_episodes", 1, "--save_path", "out", **options)
    assert (tmp_path / "out/model.safetensors").exists()
