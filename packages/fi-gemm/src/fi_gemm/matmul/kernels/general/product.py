"""The general product kernel: any GPU, shape and strides.

Weights take the tall side of the tensor cores, from where they can be fed from registers, so sums are transposed.
"""

import triton
import triton.language as tl

from fi_core.kernels import parts
from fi_core.kernels.formats import widen
from fi_core.kernels.parts import at, wait_for_inputs
from fi_gemm.matmul.kernels.general.epilogue import Shaping, activate, scale_and_shift, weight_rows
from fi_gemm.matmul.kernels.general.operands import (
    Operand,
    load_block_scales,
    load_data,
    load_weights,
    stored_rows,
)
from fi_gemm.matmul.kernels.general.tiles import count_tiles, place_block, read_tile
from fi_gemm.quantize.kernels.tiles import in_matrix


@triton.constexpr_function
def _common_dtype(x_dtype, w_format, arch):
    """One that holds both operands exactly, or None where the tensor cores take them as they are."""
    if x_dtype.primitive_bitwidth == 8:
        return None if arch >= 89 else tl.float16
    # fp16 lacks the range of MX scales, and tf32 has as many digits. The interpreter cannot multiply in bf16.
    needs_fp32 = w_format.startswith("mx") if x_dtype == tl.float16 else arch == 0
    return tl.float32 if needs_fp32 else x_dtype


@triton.jit
def sum_products(
    x, w, depth, height, X_FORMAT: tl.constexpr, W_FORMAT: tl.constexpr, W_LAYOUT: tl.constexpr, W_ORDER: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr, IS_BLOCKED: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The main loop: fp32 [rows of w, rows of x], for two `Operand`s. `DEPTH` must be 128 for fp32 scales."""
    DTYPE: tl.constexpr = _common_dtype(x.data.ptr.dtype.element_ty, W_FORMAT, parts.ARCH)
    HAS_W_BLOCKS: tl.constexpr = W_FORMAT == "fp8_1x128" or W_FORMAT == "fp8_128x128"
    sums = tl.zeros((w.rows.shape[0], x.rows.shape[0]), tl.float32)
    for first in range(0, depth, DEPTH):
        x_tile = load_data(x, first, depth, DEPTH)
        w_tile = load_weights(w, first, depth, height, DEPTH, W_FORMAT, W_LAYOUT, W_ORDER, IS_TRANSPOSED, IS_BLOCKED)
        if DTYPE is not None:
            x_tile, w_tile = widen(x_tile, DTYPE), widen(w_tile, DTYPE)
        if X_FORMAT != "" or HAS_W_BLOCKS:
            # FP8 tensor cores sum with few bits, so each step starts from zero.
            part = tl.dot(w_tile, x_tile.T, max_num_imprecise_acc=DEPTH)
            if HAS_W_BLOCKS:
                part *= load_block_scales(w, first, W_FORMAT)[:, None]
            if x.scales is not None:
                part *= load_block_scales(x, first, X_FORMAT)[None, :]
            sums += part
        else:
            sums = tl.dot(w_tile, x_tile.T, sums, input_precision="tf32")
    return sums


@triton.jit
def product(
    x, w, out, x_scales, w_scales, x_factor, w_factor, bias, row_ids,
    alpha, beta, limit, gate_factor, out_factor, tiles,
    X_FORMAT: tl.constexpr, W_FORMAT: tl.constexpr, W_LAYOUT: tl.constexpr, W_ORDER: tl.constexpr,
    ACTIVATION: tl.constexpr, PAIRING: tl.constexpr, IS_TRANSPOSED: tl.constexpr, IS_BLOCKED: tl.constexpr,
    DEPTH_STEP: tl.constexpr, WIDTH_STEP: tl.constexpr, ROWS: tl.constexpr, FEATURES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    IS_GATED: tl.constexpr = PAIRING != ""
    COLUMNS: tl.constexpr = FEATURES // 2 if IS_GATED else FEATURES
    # Rounding changes neither size. It tells the compiler what divides them.
    depth = x.shape[len(x.shape) - 1] // DEPTH_STEP * DEPTH_STEP
    width = out.shape[len(out.shape) - 1] // WIDTH_STEP * WIDTH_STEP
    wait_for_inputs()
    row_tiles, column_tiles = count_tiles(tiles, out, ROWS), tl.cdiv(width, COLUMNS)
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    index, column_tile = place_block(tl.program_id(0), row_tiles, column_tiles)
    tile = read_tile(tiles, index, out, ROWS)
    rows, has_row = tile.first_row + tl.arange(0, ROWS), tl.arange(0, ROWS) < tile.rows
    weight, has_failed = tl.maximum(tile.weight, 0), tile.weight < 0
    features, has_feature = weight_rows(column_tile * COLUMNS, tl.where(has_failed, 0, width), FEATURES, PAIRING)
    features, x_rows = stored_rows(features, W_ORDER), rows
    if row_ids is not None:
        x_rows = tl.load(at(row_ids, (rows,)), has_row, 0)

    sums = sum_products(
        Operand(x, x_scales, tile.group, x_rows, has_row), Operand(w, w_scales, weight, features, has_feature), depth,
        2 * width if IS_GATED else width, X_FORMAT, W_FORMAT, W_LAYOUT, W_ORDER, IS_TRANSPOSED, IS_BLOCKED, DEPTH,
    )  # fmt: skip
    results = scale_and_shift(sums, x_factor, w_factor, bias, tile.group, weight, features, has_feature)
    results = activate(results, Shaping(alpha, beta, limit, gate_factor, out_factor), weight, ACTIVATION, IS_GATED)
    results = tl.where(has_failed, float("nan"), results)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    tl.store(in_matrix(out, tile.group, (rows[None, :], columns)), results, has_row[None, :] & (columns < width))
