"""New tensors, for the least host time."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

# What torch.compile's own code allocates with: the caching allocator, at half the cost of `new_empty`.
_empty_on_current_device: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty, contiguous tensor on the device of `like`."""
    # A subclass, such as a fake tensor, makes its own kind.
    if not is_compiling() and type(like) is Tensor and like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        sizes = tuple(map(operator.index, shape))  # a size given as a tensor would be cached by its identity
        return _empty_on_current_device(sizes, _strides(sizes), dtype)
    return like.new_empty(size=shape, dtype=dtype)  # by keyword, torch parses a shape a microsecond sooner


def constant(like: Tensor, value: int) -> Tensor:
    """One int32 on the device of `like`. Calls may share it, so nothing may write it."""
    # A graph needs its own: a shared one could be freed before a replay.
    if not is_compiling() and type(like) is Tensor and like.is_cuda and not torch.cuda.is_current_stream_capturing():
        device = like.get_device()
        if device == torch._C._cuda_getDevice():
            return _shared_constant(value, device, torch._C._cuda_getCurrentRawStream(device))
    return like.new_full((1,), value, dtype=torch.int32)  # a copy from the host would wait, and could not be captured


@functools.lru_cache(256)
def _shared_constant(value: int, device: int, stream: int) -> Tensor:
    """Each stream has its own, so that its readers come after the fill and before the memory's next use."""
    return _empty_on_current_device((1,), (1,), torch.int32).fill_(value)


@functools.lru_cache(4096)
def _strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in sizes[axis + 1 :]) for axis in range(len(sizes)))
