import os
import sys

import pytest

from coati.distributed import huge_pages
from tests.support.runs import run

NAME = "THP_MEM_ALLOC_ENABLE"
# Prints the kernel's flags for the memory of a large tensor. `hg` says that huge pages were asked for.
PROGRAM = r"""
import re, torch, coati.recipes.training
tensor = torch.zeros(2**24)
for start, end, flags in re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read()):
    if int(start, 16) <= tensor.data_ptr() + 2**24 < int(end, 16):
        print(flags)
"""


@pytest.mark.parametrize(
    ("policy", "given", "wanted"),
    [
        ("always [madvise] never", None, "1"),
        ("[madvise]", "0", "0"),
        ("madvise [never]", None, None),
        (None, None, None),
    ],
)
def test_they_are_asked_for_only_where_that_helps_and_the_user_has_not_said_no(
    policy, given, wanted, tmp_path, monkeypatch
):
    monkeypatch.setattr(huge_pages, "_POLICY", tmp_path / "enabled")
    monkeypatch.setenv(NAME, given) if given else monkeypatch.delenv(NAME, raising=False)
    if policy:
        (tmp_path / "enabled").write_text(policy)
    huge_pages.ask_for_huge_pages()
    assert os.environ.get(NAME) == wanted


@pytest.mark.skipif(os.environ.get(NAME) != "1", reason="this system does not give huge pages on request")
def test_torch_hears_of_it_even_if_it_was_imported_first(monkeypatch):
    monkeypatch.delenv(NAME)
    assert "hg" in run(sys.executable, "-c", PROGRAM).stdout.split()
