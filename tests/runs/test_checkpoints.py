"""All ranks write a checkpoint, and it holds what one plain process would have written."""

import json
import os
import zlib

import pytest
import torch
from safetensors.torch import load_file

from coati.assembly.builders import spec_of
from coati.distributed.world import World
from coati.models import ActorNetwork, Source
from coati.runs import checkpoints
from coati.runs.checkpoints import save_checkpoint
from coati.strategies import StrategyOptions, create_strategy
from coati.strategies.spec import OptimizerConfig
from tests.support.forks import on_ranks
from tests.support.models import plain_lm

FILE_BYTES = 100_000


def save_in_each_setting(model, folder):
    world, write, names = World.join(), checkpoints._write, []
    strategy = create_strategy("fsdp", world, StrategyOptions("fp32"))
    engines = {"actor": strategy.prepare(spec_of(ActorNetwork, Source.open(model, "")), OptimizerConfig(1, 1))}
    checkpoints.FILE_BYTES = FILE_BYTES
    checkpoints._crc32 = None  # nothing is read again

    def save(setting, step=1):
        names.clear()
        path = save_checkpoint(engines, checkpoints.Checkpoints(folder / setting), step, {"step": step}, keep=1)
        (folder / f"{setting} {world.rank}.json").write_text(json.dumps({"path": path and path.name, "wrote": names}))

    def noted(path, data):
        if world.rank == 1 and names and "step-000002" in str(path):
            raise OSError("No space left on device")
        names.append(path.name)
        return write(path, data)

    checkpoints._write = noted
    save("shared")
    save("full")
    save("full", step=2)
    if world.rank == 1:  # as on a host that has no such folder
        os.access = lambda *_: False
    save("apart")


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    on_ranks(2, save_in_each_setting, tiny.causal("llama"), folder := tmp_path_factory.mktemp("saved"))
    return folder


def notes(folder, setting):
    return [json.loads((folder / f"{setting} {rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("setting", ["shared", "apart", "full"])
def test_it_holds_each_weight_once_and_whole_under_the_right_checksums(saved, tiny, setting):
    [path] = (saved / setting / "checkpoints").iterdir()
    files = {file.name: zlib.crc32(file.read_bytes()) for file in path.iterdir() if file.name != "manifest.json"}
    assert json.loads((path / "manifest.json").read_text()) == {"format_version": 1, "crc32": files}
    tensors = [item for file in path.glob("*.safetensors") for item in load_file(file).items()]
    wanted = {f"actor/model.{name}/weight": w for name, w in plain_lm(tiny.causal("llama")).named_parameters()}
    assert len(tensors) == 4 * len(wanted)
    torch.testing.assert_close({name: t for name, t in tensors if name.endswith("/weight")}, wanted, atol=0, rtol=0)
    assert checkpoints.Checkpoints(saved / setting).newest().state["step"] == 1


def test_ranks_that_share_the_folder_write_about_as_much_each_in_bounded_files(saved):
    path = saved / "shared/checkpoints/step-000001"
    sizes = [[(path / name).stat().st_size for name in rank["wrote"]] for rank in notes(saved, "shared")]
    assert min(map(len, sizes)) > 2 and max(map(max, sizes)) < 1.05 * FILE_BYTES
    assert sum(sizes[0]) == pytest.approx(sum(sizes[1]), rel=0.25)


def test_a_rank_without_the_folder_writes_nothing(saved):
    assert notes(saved, "apart")[1] == {"path": "step-000001", "wrote": []}


def test_one_ranks_full_disk_costs_that_checkpoint_alone(saved):
    assert [rank["path"] for rank in notes(saved, "full")] == [None, None]
    assert os.listdir(saved / "full/checkpoints") == ["step-000001"]
