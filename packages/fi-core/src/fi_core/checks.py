"""Argument checks shared by every family. Each error names the argument, what it got and what it needs."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from fi_core.callers import with_origin
from fi_core.memory import allocate

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8S = (torch.float8_e4m3fn, torch.float8_e5m2)
INDICES = (torch.int32, torch.int64)

# Size limits that several operators share. docs/limits.md lists them all.
MAX_COUNT = 2**30  # of what a kernel steps through in 32 bits, which leaves room to round up to a tile
MAX_SCALED_ROW = 2**28  # offsets within a band of tiled scales have 32 bits
MAX_VOCABULARY = 2**24  # one program merges the summaries of a whole row
MAX_HEADS = 65535  # a grid's second axis
MAX_HELD = 4096  # elements of a row that one program holds whole


def _either(choices: Sequence[object]) -> str:
    return " or ".join(map(str, choices))


def check_integer(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> int:
    if not isinstance(value, (int, Integral)):  # int first: it is much quicker to test
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an integer")
    if not least <= (number := int(value)) <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} is {value}, but must be {allowed}")
    return number


def check_size(name: str, size: int, unit: str, most: int) -> None:
    """Refuse a size that the kernels cannot take. Call it from a cached function, where it costs no host time."""
    if size > most:
        raise ValueError(f"{name} has {size} {unit}, but on a GPU may have at most {most}")


def check_tensor(name: str, value: object, dtypes: Sequence[torch.dtype], *ranks: int) -> torch.Size:
    """Require a tensor with one of `dtypes` and, if any are given, one of `ranks`. Returns its shape."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{with_origin(name, value)} is a {type(value).__name__}, but must be a tensor")
    if value.dtype not in dtypes:
        raise ValueError(f"{with_origin(name, value)} has dtype {value.dtype}, but needs {_either(dtypes)}")
    shape = value.shape
    if ranks and len(shape) not in ranks:
        raise ValueError(f"{with_origin(name, value)} has shape {tuple(shape)}, but needs {_either(ranks)} dimensions")
    return shape


def check_shape(name: str, value: object, dtypes: Sequence[torch.dtype], shape: Sequence[int]) -> None:
    """Require a tensor with one of `dtypes` and exactly `shape`."""
    if isinstance(value, Tensor) and value.dtype in dtypes and value.shape == shape:
        return
    found = check_tensor(name, value, dtypes)
    if found != tuple(shape):
        raise ValueError(f"{with_origin(name, value)} has shape {tuple(found)}, but needs {tuple(shape)}")


def one_element(name: str, scale: Tensor) -> Tensor:
    """Check that a scale is one fp32 element, and return it as a 1-D view."""
    shape = check_tensor(name, scale, (torch.float32,))
    if shape.numel() != 1:
        raise ValueError(f"{with_origin(name, scale)} has shape {tuple(shape)}, but needs one element")
    return scale if len(shape) == 1 else scale.view(1)


def check_scale(name: str, scale: Tensor | float | None) -> Tensor | float:
    """Return a positive, finite float, or `one_element` of a tensor, whose value the host cannot see."""
    if isinstance(scale, Tensor):
        return one_element(name, scale)
    if not isinstance(scale, (float, Real)):
        raise TypeError(f"{name} is a {type(scale).__name__}, but must be a float or a tensor")
    if not 0 < scale < math.inf:
        raise ValueError(f"{name} is {scale}, but must be positive and finite")
    return float(scale)


def check_or_allocate(
    name: str, value: Tensor | None, dtype: torch.dtype, shape: Sequence[int], like: Tensor
) -> Tensor:
    """Return the caller's output tensor, checked, or a new one on the device of `like`."""
    if value is None:
        return allocate(like, shape, dtype)
    if not (isinstance(value, Tensor) and value.dtype is dtype and value.shape == shape):
        check_shape(name, value, (dtype,), shape)
    return value
