import os
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coati.distributed.cluster import threads_on
from coati.distributed.shared_memory import SharedMemory

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool])
TENSORS = st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=2), DTYPES), max_size=8)


@given(TENSORS, st.integers(1, 900), st.sampled_from([None, torch.float16]), st.booleans())
def test_tensors_arrive_as_they_were_sent(kinds, limit, dtype, on_another_host):
    sent = {str(i): (9 * torch.randn(shape)).to(kind).t() for i, (shape, kind) in enumerate(kinds)}
    got, memory = {}, SharedMemory()
    for bucket in memory.buckets(sent.items(), limit, dtype):
        tensors = dict(pickle.loads(pickle.dumps(bucket.with_bytes() if on_another_host else bucket)))
        assert len(tensors) == 1 or sum(tensor.nbytes for tensor in tensors.values()) <= limit
        got |= {name: tensor.clone() for name, tensor in tensors.items()}
    torch.testing.assert_close(got, {name: t.to(dtype or t.dtype) for name, t in sent.items()}, atol=0, rtol=0)


@pytest.mark.parametrize("has_memfd", [True, False])
def test_only_an_address_is_pickled_and_no_reader_can_change_what_another_reads(monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    memory = SharedMemory()
    [bucket] = memory.buckets([("weight", torch.ones(10**6))], 2**28)
    assert len(pickle.dumps(bucket)) < 1000
    dict(bucket)["weight"].zero_()
    assert dict(bucket)["weight"].all()


@pytest.mark.parametrize(
    ("node", "workers", "threads"), [({"CPU": 96, "GPU": 8}, 2, 12), ({"CPU": 16}, 4, 4), ({"CPU": 2}, 3, 1)]
)
def test_rays_workers_share_a_nodes_cores(node, workers, threads):
    assert threads_on(node, workers) == threads
