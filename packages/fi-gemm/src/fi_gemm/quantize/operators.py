"""The operators, behind functions that make their outputs. Callers have checked the arguments."""

import torch
from torch import Tensor

from fi_core.formats import BYTE_SCALE_FORMATS, FP4_FORMATS, scale_shape, tiled_shape
from fi_core.memory import allocate
from fi_core.operator import Operator
from fi_core.remember import once_per_shapes
from fi_core.sizes import ceil_div
from fi_gemm.quantize import launch, reference

_quantize = Operator(
    "quantize", reference=reference.quantize, launcher=launch.quantize, writes=["data", "scales", "factor"]
)
_dequantize = Operator("dequantize", reference=reference.dequantize, launcher=launch.dequantize, writes=["out"])
_rearrange = Operator("rearrange", reference=reference.rearrange, launcher=launch.rearrange, writes=["out"])
_BY_SIZE = {1: torch.uint8, 2: torch.bfloat16, 4: torch.int32, 8: torch.int64}


def encode(
    x: Tensor,
    format: str,
    layout: str,
    global_scale: Tensor | None = None,
    *,
    factor: Tensor | None = None,
    counts: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    alignment: int = 1,
    is_inverse: bool = False,
    is_gated: bool = False,
    column_major_scales: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The data and the scales of a 2-D or 3-D `x`. A `factor` is filled with the inverse of the global scale."""
    data_shape, shape = _encoded_shapes((format, layout, alignment, is_gated), x)
    dtype = torch.uint8 if format in FP4_FORMATS else dtype
    data, scales = allocate(x, data_shape, dtype), None
    if shape:
        scale_dtype = torch.uint8 if format in BYTE_SCALE_FORMATS else torch.float32
        if column_major_scales:
            *groups, rows, columns = shape
            step = ceil_div(max(rows, 1), 4) * 4
            scales = allocate(x, (*groups, columns, step), scale_dtype)[..., :rows].mT
        else:
            scales = allocate(x, shape, scale_dtype)
    _quantize(x, data, scales, factor, global_scale, counts, format, layout, dtype, alignment, is_inverse, is_gated)
    return data, scales


@once_per_shapes
def _encoded_shapes(settings: tuple[str, str, int, bool], x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """Of the data and of the scales."""
    format, layout, alignment, is_gated = settings
    *outer, width = x.shape
    width = ceil_div(width // 2 if is_gated else width, alignment) * alignment
    scales = None if format == "fp8" else scale_shape((*outer, width), format, layout)
    return (*outer, width // 2 if format in FP4_FORMATS else width), scales


def decode(
    data: Tensor, scales: Tensor | None, factor: Tensor | None, format: str, layout: str, dtype: torch.dtype
) -> Tensor:
    *outer, width = data.shape
    out = allocate(data, (*outer, 2 * width if format in FP4_FORMATS else width), dtype)
    _dequantize(data, scales, factor, out, format, layout, dtype)
    return out


def rearrange(x: Tensor, order: str | None, layout: str = "linear") -> Tensor:
    """A copy of `x [groups, rows, columns]` with each group's rows in `order`. One kernel serves dtypes of a size."""
    if x.dtype.itemsize not in _BY_SIZE:
        raise ValueError(f"a tensor of {x.dtype} cannot be rearranged: its elements need 1, 2, 4 or 8 bytes")
    groups, rows, columns = x.shape
    shape = (rows, columns) if layout == "linear" else tiled_shape(rows, columns, layout)
    bits = x.view(_BY_SIZE[x.dtype.itemsize])
    out = bits.new_empty((groups, *shape))
    _rearrange(bits, out, order, layout)
    return out.view(x.dtype)
