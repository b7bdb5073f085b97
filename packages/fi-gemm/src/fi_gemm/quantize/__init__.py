"""Quantised values, and the functions that make and read them."""

import torch
from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, FP8S, check_tensor
from fi_core.formats import FP4_FORMATS
from fi_gemm.quantize.operators import decode, encode
from fi_gemm.quantize.value import Quantized, check_blocks, check_format

__all__ = ["Quantized", "dequantize", "quantize"]


@public
def quantize(
    x: Tensor,
    format: str,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    layout: str = "linear",
    global_scale: Tensor | None = None,
    column_major_scales: bool = False,
) -> Quantized:
    """Quantise `x [.., rows, K]` along its rows. `dtype` is that of FP8 data.

    "fp8" and "nvfp4" multiply by `global_scale` first: fp32, with one element or one for each group of a 3-D `x`. By
    default it maps the largest magnitude to the top of the format, which costs another pass over `x`.
    With `column_major_scales`, each column of linear scales is contiguous and padded to a multiple of four.
    """
    check_format(format, layout)
    shape = check_tensor("x", x, FLOATS)
    check_blocks("x", shape, format)
    dtypes = FP8S[:1] if format in FP4_FORMATS else FP8S
    if dtype not in dtypes:
        raise ValueError(f"dtype is {dtype}, but {format} needs {' or '.join(map(str, dtypes))}")
    if layout == "128x4_groups":
        raise ValueError("layout is '128x4_groups', but only linear, 128x4 and 8x4 can be written")
    if column_major_scales and (format == "fp8" or layout != "linear"):
        raise ValueError(f"column_major_scales needs linear block scales, but got {format} in {layout}")
    factor = None
    if format in ("fp8", "nvfp4"):
        if global_scale is None:
            global_scale = _full_range_scale(x, 448 * 6 if format == "nvfp4" else torch.finfo(dtype).max)
        global_scale = checked_global_scale("global_scale", global_scale, shape[0] if len(shape) == 3 else 1)
        factor = torch.empty_like(global_scale) if x.numel() else global_scale.reciprocal()
    elif global_scale is not None:
        raise ValueError(f"global_scale was given, but only fp8 and nvfp4 have one, not {format}")

    folded = 0 if len(shape) <= 3 else len(shape) - (2 if format == "fp8_128x128" else 1)
    if folded:
        x = x.flatten(0, folded - 1)
    data, scales = encode(
        x, format, layout, global_scale, factor=factor, dtype=dtype, column_major_scales=column_major_scales
    )
    if folded:
        data = torch.unflatten(data, 0, shape[:folded])
        if scales is not None and layout == "linear":
            scales = torch.unflatten(scales, 0, shape[:folded])
    return Quantized(format, data, scales, factor, layout)


@public
def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `data * block scale * factor`, computed in fp32."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q is a {type(q).__name__}, but must be a Quantized")
    check_float_dtype("dtype", dtype)
    if q.layout == "128x4_groups":
        raise ValueError("q has the layout 128x4_groups, which only grouped_linear can read, with its indptr")
    data, scales, factor = q.data, q.scales, q.factor
    if factor is not None:
        groups = len(factor) if data.ndim == 3 and factor.numel() != 1 else 1
        factor = factor.reshape(groups, factor.shape[-2] if factor.ndim > 1 else 1)
    if data.ndim <= 3:
        return decode(data, scales, factor, q.format, q.layout, dtype)
    if scales is not None and q.layout == "linear":
        scales = scales.flatten(0, -3)
    return decode(data.flatten(0, -3), scales, factor, q.format, q.layout, dtype).view(q.shape)


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise ValueError(f"{name} is {dtype!r}, but must be {' or '.join(map(str, FLOATS))}")


def checked_global_scale(name: str, scale: Tensor, groups: int = 1) -> Tensor:
    """As `[1]` or `[groups]`."""
    shape = check_tensor(name, scale, (torch.float32,))
    if scale.numel() != 1 and shape != (groups,):
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs one element" + f" or ({groups},)" * (groups != 1))
    return scale if len(shape) == 1 else scale.view(1)


def _full_range_scale(x: Tensor, most: float) -> Tensor:
    largest = (
        torch.linalg.vector_norm(x.detach(), torch.inf).float() if x.numel() else x.new_zeros((), dtype=torch.float32)
    )
    return most / largest.clamp(min=1e-30)  # stays finite for zeros
