"""The quantisers, which have no peer here and are held against the floor."""

import random
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fi_gemm
from fi_bench.groups.norm import HIDDEN_SIZES
from fi_bench.products import BLOCKS
from fi_bench.row import Call, Check, Row, draw_dtype, draw_size, dtype_label, random_inputs
from fi_core.formats import dequantize_blocks, scale_shape

CASES = (
    *((format, "linear") for format in ("fp8", *BLOCKS)),
    *((format, "128x4") for format in ("mxfp8", "mxfp4", "nvfp4")),
)
GLOBAL_SCALES = {"fp8": 448 / 8, "nvfp4": 448 * 6 / 8}  # for values of up to 8


def quantize(format: str, layout: str, rows: int, columns: int, dtype: torch.dtype = torch.bfloat16) -> Row:
    four_bits = format.endswith("fp4")
    block_rows, block_columns = BLOCKS.get(format, (rows, columns))

    def setup(device: torch.device) -> Call:
        scale = torch.full((1,), GLOBAL_SCALES[format], device=device) if format in GLOBAL_SCALES else None
        return partial(fi_gemm.quantize, format=format, layout=layout, global_scale=scale)

    def expect(x: Tensor) -> Check:
        """Half a step of e4m3 is at most 1/16 of a block's largest value, and of e2m1 a quarter."""

        def largest(values: Tensor) -> Tensor:
            return values.abs().view(rows, -1, 16 if format == "nvfp4" else 32).amax(-1)

        def check(output: fi_gemm.Quantized) -> None:
            values = dequantize_blocks(output.data, output.scales, format, layout)
            error = largest((values if output.factor is None else values * output.factor) - x)
            assert (error <= largest(x).float() / (4 if four_bits else 16)).all(), "a value is over half a step off"

        return check

    scale_bytes = (4 if format.startswith("fp8") else 1) / (block_rows * block_columns)
    return Row(
        group="quantize",
        name=f"quantize {format} {layout} {rows}x{columns}" + f" {dtype_label(dtype)}" * (dtype is not torch.bfloat16),
        make_inputs=random_inputs(dtype, (rows, columns)),
        expect=expect,
        ours=setup,
        peers={},
        nbytes=rows * columns * (dtype.itemsize + (0.5 if four_bits else 1) + scale_bytes),
    )


def rows() -> list[Row]:
    return [quantize(format, layout, count, 7168) for count in (16, 16384) for format, layout in CASES]


def _by_flashinfers_name(format: str, *size: Any) -> Row:
    row, name = quantize(format, "128x4", *size), f"{format}_quantize"

    def setup(device: torch.device) -> Call:
        scale = {"a_global_sf": torch.full((1,), GLOBAL_SCALES[format], device=device)} if format == "nvfp4" else {}
        return partial(getattr(fi_gemm, name), **scale)

    def expect(x: Tensor) -> Check:
        check, tiles = row.expect(x), scale_shape(x.shape, format, "128x4")
        factor = torch.full((1,), 1 / GLOBAL_SCALES[format], device=x.device) if format == "nvfp4" else None
        return lambda output: check(fi_gemm.Quantized(format, output[0], output[1].reshape(tiles), factor, "128x4"))

    return replace(row.through(f"{name}()", setup), expect=expect)


def _draw(rng: random.Random) -> Row:
    format, layout = rng.choice(CASES)
    size = draw_size(rng, 1, 16384), rng.choice(HIDDEN_SIZES), draw_dtype(rng)
    return _by_flashinfers_name(format, *size) if layout == "128x4" else quantize(format, layout, *size)


DRAWS = [_draw]
