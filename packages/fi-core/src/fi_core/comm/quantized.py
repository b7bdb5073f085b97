"""Checks the arguments of the patterns that quantise, and turns them into those of the norm."""

from typing import Any

import torch
from torch import Tensor

from fi_core.checks import FP8S, check_or_allocate, check_scale, check_shape, check_tensor
from fi_core.comm.enums import QuantizationSFLayout
from fi_core.formats import tiled_shape
from fi_core.ops.norm.outputs import fp4_data

# The tensor to return, the one that the norm writes, and the norm's options.
Result = tuple[Tensor, Tensor, dict[str, Any]]


def fp8_result(input: Tensor, quant_out: Tensor | None, scale_factor: Tensor | float | None) -> Result:
    if quant_out is None:
        quant_out = check_or_allocate("quant_out", None, torch.float8_e4m3fn, input.shape, input)
    check_shape("quant_out", quant_out, FP8S, input.shape)
    scale = check_scale("scale_factor", scale_factor)
    return quant_out, quant_out, {"format": "fp8", "scale" if isinstance(scale, Tensor) else "scale_value": scale}


def fp4_result(
    input: Tensor,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    scale_factor: Tensor | float | None,
    layout_code: int | None,
) -> Result:
    if layout_code == QuantizationSFLayout.SWIZZLED_8x4:
        raise NotImplementedError("layout_code is SWIZZLED_8x4, but only SWIZZLED_128x4 and LINEAR are offered")
    if layout_code not in (None, QuantizationSFLayout.SWIZZLED_128x4, QuantizationSFLayout.LINEAR):
        raise ValueError(f"layout_code is {layout_code!r}, but must be a QuantizationSFLayout")
    is_tiled = layout_code != QuantizationSFLayout.LINEAR
    quant_out, codes = fp4_data("quant_out", quant_out, input, 16)
    rows, columns = input.shape[0], input.shape[1] // 16
    scales = _scale_bytes(scale_out, tiled_shape(rows, columns, "128x4") if is_tiled else (rows, columns), is_tiled)
    scale = check_scale("scale_factor", scale_factor)
    if not isinstance(scale, Tensor):
        scale = input.new_full((1,), scale, dtype=torch.float32)
    return quant_out, codes, dict(format="nvfp4", scale=scale, scales=scales, block_size=16, is_tiled=is_tiled)


def _scale_bytes(scale_out: Tensor | None, shape: tuple[int, int], is_tiled: bool) -> Tensor:
    """Engines pass a buffer that may be larger than needed, or hold four scales in an int32."""
    found = check_tensor("scale_out", scale_out, (torch.float8_e4m3fn, torch.uint8, torch.int32))
    assert scale_out is not None
    if not is_tiled and found == shape and scale_out.dtype is not torch.int32:
        return scale_out.view(torch.uint8)
    size = shape[0] * shape[1]
    if not scale_out.is_contiguous() or scale_out.numel() * scale_out.itemsize < size:
        raise ValueError(
            f"scale_out has shape {tuple(found)} and strides {scale_out.stride()}, but needs {size} contiguous bytes"
        )
    return scale_out.view(-1).view(torch.uint8)[:size].view(shape)
