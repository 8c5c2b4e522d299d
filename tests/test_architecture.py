import ast
import sys
from graphlib import TopologicalSorter
from importlib import import_module

import pytest

from tests.support.runs import ROOT, run

FLOORS = [
    {"errors", "seeding", "prefixes", "deferred"},
    {"batch", "config", "embedded", "images"},
    {"distributed", "migration"},
    {"data", "models", "objectives", "strategies"},
    {"trajectory", "planner"},
    {"rewards", "rollout", "runs"},
    {"agents", "assembly"},
    {"endpoint"},
    {"sampling"},
    {"trainer"},
    {"recipes"},
    {"tools"},
    {"cli"},
    {"__main__"},
]
MANUAL = ("python", "trainers", "extending", "rewards")


def modules():
    for file in (ROOT / "coati").rglob("*.py"):
        yield ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"), file


def imports():
    """Wherever they stand: in functions and under TYPE_CHECKING too. The top package only hands names on."""
    known = dict(modules())
    for module, file in known.items():
        for node in ast.walk(ast.parse(file.read_text())) if module != "coati" else ():
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from ((module, name if name in known else node.module) for name in inner)


def own_imports():
    return [(module, name) for module, name in imports() if name.startswith("coati.")]


def test_imports_run_downward_only():
    floor = {name: number for number, names in enumerate(FLOORS) for name in names}
    parts = {(module.split(".")[1], name.split(".")[1]) for module, name in own_imports()}
    assert not {(part, other) for part, other in parts if other != part and floor[other] >= floor[part]}


def test_no_modules_import_each_other_even_inside_a_folder():
    graph = TopologicalSorter()
    for module, name in own_imports():
        graph.add(module, name)
    assert len(list(graph.static_order())) > 100  # a circle raises an error that names its modules


def test_each_engine_is_imported_in_its_own_packages():
    homes = {
        "accelerate": "strategies",
        "deepspeed": "strategies",
        "colossalai": "strategies",
        "wandb": "runs",
        "triton": "rollout",
        "vllm": "rollout",
        "ray": "distributed",
        "datasets": "data",
        "peft": "models",
    }
    found = {(name.split(".")[0], module.split(".")[1]) for module, name in imports()}
    assert {pair for pair in found if pair[0] in homes} == set(homes.items())


def test_optional_packages_are_imported_only_when_used():
    optional = {"wandb", "datasets", "colossalai", "deepspeed", "tensorboard", "ray", "vllm", "math_verify"}
    run(sys.executable, "-c", f"import sys, coati.recipes.training; assert not {optional} & set(sys.modules)")


@pytest.mark.parametrize("package", ["", ".trainer", ".models", ".strategies", ".rewards"])
def test_every_public_name_exists_and_is_documented(package):
    manual, module = (
        "".join((ROOT / f"docs/{page}.md").read_text() for page in MANUAL),
        import_module(f"coati{package}"),
    )
    for name in module.__all__:
        assert getattr(module, name).__doc__ and f"`{name}" in manual, name
