"""Loads tiles of either operand, from any rows. What lies outside an operand comes as zeros."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_core.kernels.formats import decode_fp4, decode_scales, scale_offset, widen
from fi_core.kernels.parts import at
from fi_gemm.quantize.kernels.tiles import in_matrix


class Operand(NamedTuple):
    data: Any
    scales: Any
    matrix: Any  # its index, if `data` holds several
    rows: Any  # a vector, in any order
    exists: Any  # for each row


@triton.jit
def stored_rows(rows, ORDER: tl.constexpr):
    """Where each row lies after `fi_core.formats.shuffled_rows`, if the order is a shuffle."""
    if ORDER == "shuffled":
        rows = (rows & -32) | (rows & 3) << 3 | (rows >> 2 & 7)
    elif ORDER == "shuffled_64":
        rows = (rows & -16) | (rows & 1) << 3 | (rows >> 1 & 7)
    return rows


@triton.jit
def load_data(
    operand, first, depth, DEPTH: tl.constexpr, IS_TRANSPOSED: tl.constexpr = False, IS_BLOCKED: tl.constexpr = False
):
    """`DEPTH` stored elements of each row, which has `depth`."""
    rows, columns = operand.rows[:, None], first + tl.arange(0, DEPTH)[None, :]
    if IS_BLOCKED:
        BLOCK: tl.constexpr = 1024 // operand.data.ptr.dtype.element_ty.primitive_bitwidth
        pointers = in_matrix(operand.data, operand.matrix, (columns // BLOCK, rows, columns % BLOCK))
    elif IS_TRANSPOSED:
        pointers = in_matrix(operand.data, operand.matrix, (columns, rows))
    else:
        pointers = in_matrix(operand.data, operand.matrix, (rows, columns))
    return tl.load(pointers, operand.exists[:, None] & (columns < depth), 0.0)


@triton.jit
def load_block_scales(operand, first, FORMAT: tl.constexpr):
    """Each row's fp32 scale for the 128 elements from `first`."""
    rows = operand.rows // 128 if FORMAT == "fp8_128x128" else operand.rows
    return tl.load(in_matrix(operand.scales, operand.matrix, (rows, first // 128)), operand.exists, 0.0)


@triton.jit
def _load_byte_scales(operand, first, count, height, COUNT: tl.constexpr, LAYOUT: tl.constexpr):
    scales, rows, columns = operand.scales, operand.rows[:, None], first + tl.arange(0, COUNT)[None, :]
    if LAYOUT == "":
        pointers = in_matrix(scales, operand.matrix, (rows, columns))
    elif len(scales.shape) == 3:
        pointers = at(scales, (operand.matrix,)) + scale_offset(rows, columns, scales.shape[2], LAYOUT)
    else:  # any matrices fold into the rows
        pointers = scales.ptr + scale_offset(operand.matrix * height + rows, columns, scales.shape[1], LAYOUT)
    return tl.load(pointers, operand.exists[:, None] & (columns < count), 0)


@triton.jit
def load_weights(
    w, first, depth, height, DEPTH: tl.constexpr, FORMAT: tl.constexpr, LAYOUT: tl.constexpr, ORDER: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr, IS_BLOCKED: tl.constexpr,
):  # fmt: skip
    """`DEPTH` elements of each row, from a matrix of `height` rows. Those with byte scales come scaled, in fp32."""
    FEATURES: tl.constexpr = w.rows.shape[0]
    if FORMAT == "mxfp4" or FORMAT == "nvfp4":
        values = decode_fp4(load_data(w, first // 2, depth // 2, DEPTH // 2, IS_TRANSPOSED, IS_BLOCKED))
        if ORDER == "packed":
            values = values.reshape(FEATURES, DEPTH // 32, 8, 4).permute(0, 1, 3, 2).reshape(FEATURES, DEPTH)
    else:
        values = load_data(w, first, depth, DEPTH, IS_TRANSPOSED, IS_BLOCKED)
    if w.scales is not None:
        if w.scales.ptr.dtype.element_ty == tl.uint8:
            BLOCK: tl.constexpr = 16 if FORMAT == "nvfp4" else 32
            scales = _load_byte_scales(w, first // BLOCK, depth // BLOCK, height, DEPTH // BLOCK, LAYOUT)
            blocks = widen(values, tl.float32).reshape(FEATURES, DEPTH // BLOCK, BLOCK)
            values = (blocks * decode_scales(scales, FORMAT)[:, :, None]).reshape(FEATURES, DEPTH)
    return values
