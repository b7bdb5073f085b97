"""`allocate` gives what `new_empty` would, and `constant` what `new_full` would."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fi_core import memory
from fi_core.memory import allocate, constant

each_shape = pytest.mark.parametrize(
    "shape", [(), (0,), (5,), (3, 0, 4), (2, 1, 3), [2, 3], torch.Size([4, 6]), (np.int64(7), 9)], ids=str
)


@each_shape
def test_a_new_tensor_is_like_torchs_own(shape, device):
    like = torch.ones(4, 6, device=device).T
    found, wanted = allocate(like, shape, torch.int16), like.new_empty(shape, dtype=torch.int16)
    for describe in (lambda x: (x.shape, x.stride(), x.dtype, x.device), lambda x: x.untyped_storage().nbytes()):
        assert describe(found) == describe(wanted)


@each_shape
def test_the_gpus_strides_are_torchs_own(shape):
    assert memory._strides(tuple(shape)) == torch.empty(shape).stride()


def test_a_size_in_a_tensor_is_read_anew(device):
    like, size = torch.empty(2, device=device), torch.tensor(3)
    first = allocate(like, (size,), torch.int16)
    second = allocate(like, (size.fill_(5),), torch.int16)
    assert (len(first), len(second)) == (3, 5)


def test_a_fake_tensor_gets_a_fake_one(device):
    with FakeTensorMode():
        found = allocate(torch.empty(2, device=device), (3,), torch.float16)
        number = constant(found, 5)
    assert isinstance(found, FakeTensor) and isinstance(number, FakeTensor)


def test_constants_keep_their_values(device):
    like, values = torch.empty(2, device=device), [*range(300), 2**29, 299, 0]
    found = torch.cat([constant(like, value) for value in values])
    assert (found.tolist(), found.dtype, found.device) == (values, torch.int32, like.device)


@pytest.mark.gpu
def test_a_constant_is_shared_within_a_stream_but_not_with_a_graph():
    like, stream, graph = torch.empty(2, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    outside = constant(like, 7)
    with torch.cuda.stream(stream):
        first, second = constant(like, 7), constant(like, 7)
    with torch.cuda.graph(graph, stream=stream):
        captured = constant(like, 7)
    graph.replay()
    torch.cuda.synchronize()
    assert first is second and first is not outside and captured is not first
    assert outside.item() == first.item() == captured.item() == 7
