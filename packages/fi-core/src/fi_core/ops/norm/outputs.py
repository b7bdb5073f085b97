"""Checks or makes the data and the scales of block-scaled results."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fi_core.checks import check_or_allocate, check_shape, check_tensor
from fi_core.formats import tiled_shape
from fi_core.memory import allocate
from fi_core.sizes import ceil_div, round_up

FP4S = (torch.float4_e2m1fn_x2, torch.uint8)
_SCALE_DTYPES = {"nvfp4": (torch.float8_e4m3fn, torch.uint8), "mxfp4": (torch.uint8, torch.float8_e8m0fnu)}


def fp8_block_outputs(
    input: Tensor, shape: Sequence[int], out: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For 2-D or 3-D values of `shape`. New scales have contiguous columns, which a product reads fastest."""
    *rows, width = shape
    out = check_or_allocate("out", out, torch.float8_e4m3fn, shape, input)
    scale_shape = (*rows, ceil_div(width, 128))
    if scales is None:
        strides = (*rows[1:], 1, round_up(math.prod(rows), 4))
        return out, input.new_empty_strided(scale_shape, strides, dtype=torch.float32)
    check_shape("scales", scales, (torch.float32,), scale_shape)
    return out, scales


def fp4_data(name: str, data: Tensor | None, input: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """The tensor to return, and its bytes."""
    *rows, width = input.shape
    if width % block_size:
        raise ValueError(f"input has rows of {width} elements, but FP4 blocks need a multiple of {block_size}")
    if data is None:
        codes = allocate(input, (*rows, width // 2), torch.uint8)
        return codes.view(torch.float4_e2m1fn_x2), codes
    check_shape(name, data, FP4S, (*rows, width // 2))
    return data, data.view(torch.uint8)


def fp4_scales(
    block_scale: Tensor | None, input: Tensor, format: str, block_size: int, is_tiled: bool
) -> tuple[Tensor, Tensor]:
    """The tensor to return, and its bytes: a matrix if tiled."""
    *rows, width = input.shape
    dtypes, columns = _SCALE_DTYPES[format], width // block_size
    shape = tiled_shape(math.prod(rows), columns, "128x4") if is_tiled else (*rows, columns)
    if block_scale is None:
        codes = allocate(input, shape, torch.uint8)
        return (codes.flatten() if is_tiled else codes).view(dtypes[0]), codes
    if not is_tiled:
        check_shape("block_scale", block_scale, dtypes, shape)
        return block_scale, block_scale.view(torch.uint8)
    found = check_tensor("block_scale", block_scale, dtypes)
    if block_scale.numel() != math.prod(shape) or not block_scale.is_contiguous():
        raise ValueError(
            f"block_scale has shape {tuple(found)} and strides {block_scale.stride()}, "
            f"but swizzled scales need {math.prod(shape)} contiguous elements"
        )
    return block_scale, block_scale.view(torch.uint8).view(shape)
