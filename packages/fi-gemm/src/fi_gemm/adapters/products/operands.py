"""FlashInfer's operands and scales as `Quantized` views. Errors use the caller's names and shapes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fi_core.checks import FLOATS, FP8S, check_or_allocate, check_shape, check_tensor
from fi_core.formats import BLOCK_SIZES, FP4_FORMATS, scale_shape
from fi_gemm.matmul import Prepared
from fi_gemm.quantize import Quantized, check_float_dtype
from fi_gemm.quantize.value import FP4S, check_blocks, scale_bytes

BF16, FP32 = (torch.bfloat16,), (torch.float32,)
Names = tuple[str, str]
_FORMAT_OF_GRANULARITY = {1: "fp8_1x128", 128: "fp8_128x128"}


def check_depth(names: Names, a: Tensor, b: Tensor, axis: int, per_element: int = 1) -> None:
    """`axis` of `b` must match the rows of `a`, and its groups those of a 3-D `a`."""
    needed = list(b.shape)
    needed[axis] = a.shape[-1] // per_element
    if a.ndim == 3:
        needed[0] = a.shape[0]
    if list(b.shape) != needed or a.shape[-1] % per_element:
        raise ValueError(
            f"{names[1]} has shape {tuple(b.shape)}, but needs {tuple(needed)} for {names[0]} of {tuple(a.shape)}"
        )


def check_pair(names: Names, a: Tensor, b: Tensor, dtypes: Sequence[torch.dtype], rank: int, axis: int) -> None:
    check_tensor(names[0], a, dtypes, rank)
    check_tensor(names[1], b, dtypes, rank)
    check_depth(names, a, b, axis)


def output(out: Tensor | None, dtype: torch.dtype | None, a: Tensor, width: int, name: str = "out_dtype") -> Tensor:
    """For the rows of `a`. With no `dtype`, a given output may have any, and a new one is bf16."""
    if dtype is None:
        dtype = out.dtype if isinstance(out, Tensor) and out.dtype in FLOATS else torch.bfloat16
    check_float_dtype(name, dtype)
    return check_or_allocate("out", out, dtype, (*a.shape[:-1], width), a)


def factors(name: str, value: Tensor, count: int = 1) -> Tensor:
    shape = check_tensor(name, value, FP32)
    if value.numel() != count:
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs {count} element{'s' * (count != 1)}")
    return value.reshape(count)


def block_scaled(name: str, data: Tensor, scales: Tensor, format: str, transposed: bool = False) -> Quantized:
    """FP8 with fp32 scales, whose last two axes may be exchanged."""
    *groups, rows, columns = scale_shape(data.shape, format)
    check_shape(name, scales, FP32, (*groups, columns, rows) if transposed else (*groups, rows, columns))
    return Quantized(format, data, scales.mT if transposed else scales)


def groupwise(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, granularity: Sequence[int], mode: str | None
) -> tuple[Quantized, Quantized]:
    """The operands of the `fp8_nt_groupwise` family."""
    if mode not in ("MN", "K"):
        raise ValueError(f"scale_major_mode is {mode!r}, but must be 'MN' or 'K'")
    if not isinstance(granularity, Sequence) or tuple(granularity) not in ((1, 128, 128), (128, 128, 128)):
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
) -> Quantized:
    """`[.., rows, K]` data with tiled byte scales. Their shape is nominal: only their size and order count.

    With `rows`, they are one matrix for that many rows, whatever the shape of the data.
    """
    is_fp4 = format in FP4_FORMATS
    *outer, stored = check_tensor(names[0], data, FP4S if is_fp4 else FP8S)
    values = (*outer, 2 * stored if is_fp4 else stored)
    check_blocks(names[0], values, format)
    if isinstance(scales, Tensor) and scales.dtype is torch.float8_e4m3fn:
        scales = scales.view(torch.uint8)  # engines label all byte scales so
    scales = scale_bytes(names[1], scales, format)
    shape = scale_shape(values if rows is None else (rows, values[-1]), format, layout)
    if scales.numel() != math.prod(shape):
        raise ValueError(
            f"{names[1]} has {scales.numel()} scales, but needs {math.prod(shape)}: "
            f"{shape} in the layout {layout}, for blocks of {BLOCK_SIZES[format]}"
        )
    if not scales.is_contiguous():
        raise ValueError(f"{names[1]} has its scales out of order in memory, but needs the layout {layout}")
    return Quantized(format, data, scales.view(shape), factor, layout)


def shuffled(name: str, weight: Prepared) -> Prepared:
    """A weight whose rows, and their scales, went through `shuffle_matrix_a` with a tile of 128."""
    if weight.shape[-2] % 32:
        raise ValueError(f"{name} has {weight.shape[-2]} outputs, but a shuffled weight needs a multiple of 32")
    return weight._replace(order="shuffled")
