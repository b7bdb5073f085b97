"""FlashInfer's operands and scales as `run_product` takes them. Errors use the caller's names and shapes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fi_core.checks import FLOATS, FP8S, check_or_allocate, check_shape, check_tensor
from fi_core.formats import BLOCK_SIZES, FP4_FORMATS, scale_shape
from fi_core.remember import once_per_shapes
from fi_gemm.matmul import Prepared
from fi_gemm.quantize import check_float_dtype
from fi_gemm.quantize.value import FP4S, as_bytes, check_blocks, check_scale_bytes, in_elements

BF16, FP32 = (torch.bfloat16,), (torch.float32,)
Names = tuple[str, str]
_FORMAT_OF_GRANULARITY = {1: "fp8_1x128", 128: "fp8_128x128"}


def check_depth(names: Names, a: torch.Size, b: torch.Size, axis: int, per_element: int = 1) -> None:
    """`axis` of `b` must match the rows of `a`, and its groups those of a 3-D `a`."""
    if b[axis] * per_element != a[-1] or (len(a) == 3 and b[0] != a[0]):
        needed = [a[0] if len(a) == 3 else b[0], *b[1:]]
        needed[axis] = a[-1] // per_element
        raise ValueError(f"{names[1]} has shape {tuple(b)}, but needs {tuple(needed)} for {names[0]} of {tuple(a)}")


def check_pair(
    names: Names, a: Tensor, b: Tensor, dtypes: Sequence[torch.dtype], rank: int, axis: int
) -> tuple[torch.Size, torch.Size]:
    """Returns both shapes."""
    a_shape, b_shape = check_tensor(names[0], a, dtypes, rank), check_tensor(names[1], b, dtypes, rank)
    check_depth(names, a_shape, b_shape, axis)
    return a_shape, b_shape


def output(
    out: Tensor | None, dtype: torch.dtype | None, shape: tuple[int, ...], like: Tensor, name: str = "out_dtype"
) -> Tensor:
    """With no `dtype`, a given output may have any, and a new one is bf16."""
    if dtype is None:
        dtype = out.dtype if isinstance(out, Tensor) and out.dtype in FLOATS else torch.bfloat16
    check_float_dtype(name, dtype)
    return check_or_allocate("out", out, dtype, shape, like)


def factors(name: str, value: Tensor, *shape: int) -> Tensor:
    """In `shape`, which is `[1]` for x, and `[1 or W, 1]` for a weight."""
    found, count = check_tensor(name, value, FP32), shape[0]
    if value.numel() != count:
        raise ValueError(f"{name} has shape {tuple(found)}, but needs {count} element{'s' * (count != 1)}")
    return value if found == shape else value.reshape(*shape)


def block_scaled(name: str, data: Tensor, scales: Tensor, format: str, transposed: bool = False) -> Prepared:
    """FP8 with fp32 scales, whose last two axes may be exchanged."""
    shape = _check_block_scaled((name, format, transposed), data, scales)
    return Prepared(data, shape, format, scales.mT if transposed else scales)


@once_per_shapes
def _check_block_scaled(settings: tuple[str, str, bool], data: Tensor, scales: Tensor) -> torch.Size:
    name, format, transposed = settings
    needed = scale_shape(data.shape, format)
    check_shape(name, scales, FP32, (*needed[:-2], needed[-1], needed[-2]) if transposed else needed)
    return data.shape


def groupwise(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, granularity: Sequence[int], mode: str | None
) -> tuple[Prepared, Prepared]:
    """The operands of the `fp8_nt_groupwise` family."""
    if mode not in ("MN", "K"):
        raise ValueError(f"scale_major_mode is {mode!r}, but must be 'MN' or 'K'")
    if not isinstance(granularity, (tuple, Sequence)) or tuple(granularity) not in ((1, 128, 128), (128, 128, 128)):
        raise ValueError(f"scale_granularity_mnk is {granularity}, but must be (1, 128, 128) or (128, 128, 128)")
    x = block_scaled("a_scale", a, a_scale, _FORMAT_OF_GRANULARITY[granularity[0]], mode == "MN")
    return x, block_scaled("b_scale", b, b_scale, "fp8_128x128", mode == "MN")


def tiled(
    names: Names,
    data: Tensor,
    scales: Tensor,
    format: str,
    layout: str = "128x4",
    factor: Tensor | None = None,
    rows: int | None = None,
) -> Prepared:
    """`[.., rows, K]` data with tiled byte scales. Their shape is nominal: only their size and order count.

    With `rows`, they are one matrix for that many rows, whatever the shape of the data.
    """
    values, shape = _check_tiled((names, format, layout, rows), data, scales)
    if not scales.is_contiguous():
        raise ValueError(f"{names[1]} has its scales out of order in memory, but needs the layout {layout}")
    data, scales = as_bytes(data) if format in FP4_FORMATS else data, as_bytes(scales)
    return Prepared(data, values, format, scales if scales.shape == shape else scales.view(*shape), layout, factor)


@once_per_shapes
def _check_tiled(
    settings: tuple[Names, str, str, int | None], data: Tensor, scales: Tensor
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shapes of the values, in elements, and of their scales."""
    names, format, layout, rows = settings
    values = in_elements(check_tensor(names[0], data, FP4S if format in FP4_FORMATS else FP8S), format)
    check_blocks(names[0], values, format)
    shape = scale_shape(values if rows is None else (rows, values[-1]), format, layout)
    if not (isinstance(scales, Tensor) and scales.dtype is torch.float8_e4m3fn):  # engines label all byte scales so
        check_scale_bytes(names[1], scales, format)
    if scales.numel() != math.prod(shape):
        raise ValueError(
            f"{names[1]} has {scales.numel()} scales, but needs {math.prod(shape)}: "
            f"{shape} in the layout {layout}, for blocks of {BLOCK_SIZES[format]}"
        )
    return values, shape


def shuffled(name: str, weight: Prepared) -> Prepared:
    """A weight whose rows, and their scales, went through `shuffle_matrix_a` with a tile of 128."""
    if weight.shape[-2] % 32:
        raise ValueError(f"{name} has {weight.shape[-2]} outputs, but a shuffled weight needs a multiple of 32")
    return weight._replace(order="shuffled")
