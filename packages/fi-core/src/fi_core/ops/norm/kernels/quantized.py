"""How the norm and the gated activation store a tile of fp32 rows as FP8 or FP4."""

import triton
import triton.language as tl

from fi_core.kernels.block_scaling import quantize_blocks
from fi_core.kernels.formats import narrow, scale_offset
from fi_core.kernels.rows import in_rows, row_count

# What a thread got from one 16-byte load. For wider stores, Triton would regroup the values in shared memory.
RUN = tl.constexpr(8)


@triton.jit
def store_quantized(
    out,
    scales,
    values,
    multiplier,
    first_row,
    first_column,
    FORMAT: tl.constexpr,
    SHARING: tl.constexpr,  # elements that share a scale
    LAYOUT: tl.constexpr,
):
    """`values` are zero past the end of a row. Only "fp8" and "nvfp4" read `multiplier`."""
    ACROSS: tl.constexpr = values.shape[1] // RUN
    run = tl.arange(0, values.shape[0] * ACROSS)
    row, column = first_row + run // ACROSS, first_column + run % ACROSS * RUN
    values = tl.reshape(values, (run.shape[0], RUN))
    if FORMAT == "fp8":
        codes = narrow(values * multiplier, out)
    elif FORMAT == "fp8_1x128":
        run_scales, inverse = _fp8_scales(values, SHARING // RUN)
        codes = narrow(values * inverse[:, None], out)
    else:
        codes, run_scales = quantize_blocks(values, multiplier, FORMAT, 6.0, SHARING)

    BYTES: tl.constexpr = codes.shape[1]
    ROW_BYTES: tl.constexpr = out.shape[len(out.shape) - 1]
    first_byte, exists = column // RUN * BYTES, row < row_count(out)
    places = first_byte[:, None] + tl.arange(0, BYTES)[None, :]
    tl.store(in_rows(out, row[:, None], places), codes, exists[:, None] & (places < ROW_BYTES))
    if scales is not None:
        leads, block, inside = column % SHARING == 0, column // SHARING, exists & (first_byte < ROW_BYTES)
        if LAYOUT == "linear":
            tl.store(in_rows(scales, row, block), run_scales, leads & inside)
        else:  # the tiles cover the padding too
            pointers = scales.ptr + scale_offset(row.to(tl.int64), block, scales.shape[1], LAYOUT)
            in_tiles = (row < scales.shape[0]) & (block < scales.shape[1])
            tl.store(pointers, tl.where(inside, run_scales, 0), leads & in_tiles)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _fp8_scales(values, RUNS: tl.constexpr):
    """Each run's scale, which `RUNS` neighbours share, and its inverse.

    `quantize_blocks` divides exactly. These values are already inexact, and with few rows every instruction is latency.
    """
    of_runs = tl.reshape(tl.reduce(tl.abs(values), 1, _larger), (values.shape[0] // RUNS, RUNS))
    of_blocks = tl.reduce(of_runs, 1, _larger, keep_dims=True)
    largest = tl.reshape(tl.broadcast_to(of_blocks, of_runs.shape), (values.shape[0],))
    scales = _larger(largest * (1 / 448), 2.0**-126) + largest * 0.0  # the sum turns infinity into NaN
    return tl.where(largest == 0, 0.0, scales), 1 / scales
