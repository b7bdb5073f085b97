"""Specs hold no size, so each format, layout and dtype has one kernel for small inputs and one for large."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_core.formats import BLOCK_SIZES, FP4_FORMATS
from fi_core.gpu import Gpu
from fi_core.jit.spec import Argument, Spec, View, view
from fi_core.sizes import ceil_div

_KERNELS = "fi_gemm.quantize.kernels"


class Tile(NamedTuple):
    rows: int
    columns: int  # a multiple of 128
    warps: int


# For small inputs, then for large. A small tile gives each thread one run, and so spreads over the most blocks.
QUANTIZE_TILES = Tile(16, 128, 4), Tile(16, 512, 4)
GATED_TILES = Tile(16, 128, 4), Tile(16, 256, 4)  # twice the loads for each run
DEQUANTIZE_TILES = Tile(8, 128, 4), Tile(8, 512, 4)
SQUARE_TILE = Tile(128, 128, 16)  # one block of fp8_128x128
REARRANGE_TILE = Tile(8, 128, 4)
LARGE_PER_SM = 16384  # elements for each SM, from which an input is large

Kind = tuple[torch.dtype, int] | None  # a tensor's dtype and rank
_WIDE = ("x", "data", "out")  # the arguments that move 8 or 16 bytes at a time


def _kind(tensor: Tensor | None) -> Kind:
    return None if tensor is None else (tensor.dtype, tensor.ndim)


def _views(names: str, kinds: tuple[Kind, ...], wide: tuple[str, ...] = _WIDE) -> dict[str, View | None]:
    pairs = zip(names.split(), kinds, strict=True)
    return {name: kind and view(kind[0], *[None] * kind[1], aligned=name in wide) for name, kind in pairs}


def _spec(name: str, arch: int, tile: Tile, arguments: Mapping[str, Argument], constants: dict[str, Any]) -> Spec:
    return Spec(
        f"{_KERNELS}.{name}:{name}",
        arch,
        {**arguments, "row_tiles": "int32", "column_tiles": "int32"},
        constants=dict(constants, ROWS=tile.rows, COLUMNS=tile.columns),
        options=dict(num_warps=tile.warps),
    )


def _tile(gpu: Gpu, tiles: tuple[Tile, Tile], elements: int, columns: int) -> Tile:
    return tiles[elements >= LARGE_PER_SM * gpu.card.sm_count and columns >= tiles[1].columns]


def _cover(gpu: Gpu, spec: Spec, tile: Tile, shape: tuple[int, ...], *arguments: object) -> None:
    """Launch a program for each tile of `shape`."""
    down, across = ceil_div(shape[-2], tile.rows), ceil_div(shape[-1], tile.columns)
    gpu.launch(spec, ((shape[0] if len(shape) == 3 else 1) * down * across, 1, 1), *arguments, down, across)


@functools.cache
def _quantize_spec(arch: int, tile: Tile, format: str, layout: str, is_gated: bool, whole: bool, *kinds: Kind) -> Spec:
    views = _views("x data scales factor global_scale counts needed_rows", kinds)
    assert kinds[1]
    most = 6.0 if format in FP4_FORMATS else torch.finfo(kinds[1][0]).max
    block = 128 * 128 if format == "fp8_128x128" else BLOCK_SIZES.get(format, 0)
    constants = dict(FORMAT=format, LAYOUT=layout, MOST=most, BLOCK=block, GATED=is_gated, WHOLE=whole)
    return _spec("quantize", arch, tile, {**views, "is_inverse": "int32", "errors": "int64"}, constants)


def quantize(
    gpu: Gpu,
    x: Tensor,
    data: Tensor,
    scales: Tensor | None,
    factor: Tensor | None,
    global_scale: Tensor | None,
    counts: Tensor | None,
    format: str,
    layout: str,
    dtype: torch.dtype,
    alignment: int,
    is_inverse: bool,
    is_gated: bool,
) -> None:
    _quantize(gpu, (x, data, scales, factor, global_scale, counts, None), format, layout, is_inverse, is_gated)


def quantize_rows(gpu: Gpu, x: Tensor, data: Tensor, scales: Tensor | None, format: str, count: Tensor | None) -> None:
    """At least the first `count[0]` rows, or all."""
    _quantize(gpu, (x, data, scales, None, None, None, count), format, "linear", False, False)


def _quantize(gpu: Gpu, tensors: tuple[Any, ...], format: str, layout: str, is_inverse: bool, is_gated: bool) -> None:
    x, data, scales, _, _, counts, _ = tensors
    *groups, rows, columns = data.shape
    if not (elements := x.numel()):
        return
    if format in FP4_FORMATS:
        columns *= 2
    whole = columns % 16 == 0
    if scales is not None and layout != "linear":
        rows, columns = scales.shape[-2], scales.shape[-1] * BLOCK_SIZES[format]
    tiles = GATED_TILES if is_gated else QUANTIZE_TILES
    tile = SQUARE_TILE if format == "fp8_128x128" else _tile(gpu, tiles, elements, columns)
    spec = _quantize_spec(gpu.card.arch, tile, format, layout, is_gated, whole, *map(_kind, tensors))
    errors = 0 if counts is None else gpu.error_record("quantize")
    _cover(gpu, spec, tile, (*groups, rows, columns), *tensors, int(is_inverse), errors)


@functools.cache
def _dequantize_spec(arch: int, tile: Tile, format: str, layout: str, whole: bool, *kinds: Kind) -> Spec:
    views = _views("data scales factor indptr out", kinds)
    constants = dict(FORMAT=format, LAYOUT=layout, BLOCK=BLOCK_SIZES.get(format, 0), WHOLE=whole)
    return _spec("dequantize", arch, tile, {**views, "skipped_rows": "int32"}, constants)


def _dequantize(gpu: Gpu, inputs: tuple[Tensor | None, ...], out: Tensor, format: str, layout: str, skip: int) -> None:
    if elements := out.numel():
        shape = out.shape
        tile = _tile(gpu, DEQUANTIZE_TILES, elements, shape[-1])
        spec = _dequantize_spec(gpu.card.arch, tile, format, layout, shape[-1] % 8 == 0, *map(_kind, (*inputs, out)))
        _cover(gpu, spec, tile, shape, *inputs, out, skip)


def dequantize(
    gpu: Gpu,
    data: Tensor,
    scales: Tensor | None,
    factor: Tensor | None,
    out: Tensor,
    format: str,
    layout: str,
    dtype: torch.dtype,
) -> None:
    _dequantize(gpu, (data, scales, factor, None), out, format, layout, 0)


def widen(
    gpu: Gpu,
    data: Tensor,
    scales: Tensor | None,
    format: str,
    layout: str | None,
    indptr: Tensor | None,
    first_row: int,
    out: Tensor,
) -> None:
    """Fill `out` with the rows of `data` from `first_row` on, times their block scales. Any `indptr` is safe."""
    indptr = indptr if layout == "128x4_groups" else None
    _dequantize(gpu, (data, scales, None, indptr), out, format, layout or "linear", first_row)


@functools.cache
def _rearrange_spec(arch: int, tile: Tile, dtype: torch.dtype, layout: str) -> Spec:
    views = _views("x out", ((dtype, 3), (dtype, 3)), wide=())
    return _spec("rearrange", arch, tile, {**views, "piles": "int32", "depth": "int32"}, dict(LAYOUT=layout))


def rearrange(gpu: Gpu, x: Tensor, out: Tensor, order: str | None, layout: str) -> None:
    if x.numel():
        piles = {None: (1, 1), "interleave": (2, x.shape[1] // 2), "shuffle16": (8, 2), "shuffle32": (8, 4)}[order]
        spec = _rearrange_spec(gpu.card.arch, REARRANGE_TILE, x.dtype, layout)
        _cover(gpu, spec, REARRANGE_TILE, out.shape, x, out, *piles)
