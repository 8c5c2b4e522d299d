import ast
import sys

import coati
from tests.support.runs import ROOT, run

FLOORS = [
    {
        "__init__",
        "batch",
        "config",
        "distributed",
        "errors",
        "huge_pages",
        "options",
        "plugins",
        "seeding",
        "slurm",
        "spec",
        "threads",
        "workers",
        "cluster",
    },
    {"data", "embedded", "models", "objectives", "strategies", "tracking"},
    {"memory", "rewards", "rollout"},
    {"trainer"},
    {"recipes"},
    {"tools"},
    {"cli", "extend", "__main__"},
]


def imports():
    for file in (ROOT / "coati").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]:
                    yield file.relative_to(ROOT / "coati").with_suffix("").parts, name.split(".")


def test_imports_run_downward_only():
    floor = {name: number for number, names in enumerate(FLOORS) for name in names}
    for (part, *_), name in imports():
        if name[0] == "coati" and len(name) > 1 and name[1] != part and part not in ("__init__", "__main__"):
            assert floor[name[1]] < floor[part] or floor[name[1]] == floor[part] == 0, (part, name)


def test_each_engine_is_imported_in_one_package():
    homes = {
        "accelerate": "strategies",
        "deepspeed": "strategies",
        "colossalai": "strategies",
        "wandb": "tracking",
        "triton": "rollout",
        "vllm": "rollout",
        "ray": "cluster",
        "datasets": "data",
        "peft": "models",
    }
    assert {(name[0], path[0]) for path, name in imports() if name[0] in homes} == set(homes.items())


def test_optional_packages_are_imported_only_when_used():
    optional = {"wandb", "datasets", "colossalai", "deepspeed", "tensorboard", "ray", "vllm"}
    run(sys.executable, "-c", f"import sys, coati.recipes; assert not {optional} & set(sys.modules)")


def test_every_public_name_exists_and_is_documented():
    manual = (ROOT / "docs/python.md").read_text()
    for name in coati.__all__:
        assert getattr(coati, name).__doc__ and f"`{name}" in manual
