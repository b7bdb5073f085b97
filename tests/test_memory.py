"""`allocate` gives what `new_empty` would."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fi_core import memory
from fi_core.memory import allocate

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
def test_the_gpus_layout_suits_the_same_allocator_on_the_cpu(shape):
    found = torch._C._dynamo.guards._empty_strided_cpu(*memory._contiguous(*shape), torch.int16)
    wanted = torch.empty(shape)
    assert (found.shape, found.stride()) == (wanted.shape, wanted.stride())


def test_a_fake_tensor_gets_a_fake_one(device):
    with FakeTensorMode():
        found = allocate(torch.empty(2, device=device), (3,), torch.float16)
    assert isinstance(found, FakeTensor)
