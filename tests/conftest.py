import logging
import os
import signal
from contextlib import suppress
from functools import cache
from unittest import mock

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", TOKENIZERS_PARALLELISM="false")
if os.environ.get("COATI_TEST_GPU") != "1":  # `make gpu` sets it
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more

# A shell's background job ignores Ctrl-C, and so would the commands that tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)

if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    # Ranks wait for each other thousands of times, and would each time queue behind another worker's test.
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % workers :: workers] or cores)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

with suppress(ImportError):  # tests/gpu runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")

LONGEST = ("test_parity.py", "test_learning.py", "test_resume.py", "test_ray.py", "test_matrix.py", "test_hosts.py")


def pytest_collection_modifyitems(items):
    """Long files go first, so that the workers end together."""
    items.sort(key=lambda item: (*LONGEST, item.path.name).index(item.path.name))


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    os.environ["COATI_CACHE"] = str((base.parent if worker else base) / "cache")  # the embedded stages train once
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(autouse=True)
def environment_kept():
    """Engines set launcher variables such as RANK, which later tests' subprocesses would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def wandb_runs(tmp_path_factory, monkeypatch):
    """A function that lists this test's offline runs."""
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(folder := tmp_path_factory.mktemp("wandb")))
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):  # a table is staged there
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("wandb-tables")))
    wandb.teardown()  # it reads its variables once, and would go on in an earlier test's folder
    yield lambda: list(folder.glob("wandb/offline-run-*/*.wandb"))
    wandb.teardown()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A function that gives the folder of a tiny model that reads images. See tests/support/vision.py."""
    from tests.support.vision import build

    return cache(lambda name, seed=0: build(name, tmp_path_factory.mktemp(name), seed))


@pytest.fixture
def messages(caplog, monkeypatch):
    """What coati logs, as `messages.text`."""
    logger = logging.getLogger("coati")
    monkeypatch.setattr(logger, "propagate", False)
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, "coati")
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def cases(tiny, tmp_path_factory):
    from tests.support.cases import Cases

    return Cases(tiny, tmp_path_factory.mktemp("cases"))


@pytest.fixture(scope="session")
def callers(tmp_path_factory):
    from tests.support.agents import tuned_callers

    return tuned_callers(tmp_path_factory.mktemp("callers"))
