"""Specs hold no size, so each format, layout and dtype has one kernel for small inputs and one for large."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_core.cards import Card
from fi_core.formats import BLOCK_SIZES, FP4_FORMATS
from fi_core.gpu import Gpu, Grid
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
REARRANGE_TILES = Tile(8, 128, 4), Tile(32, 128, 4)  # for single elements, then for 16 bytes at a time
LARGE_PER_SM = 16384  # elements for each SM, from which an input is large

Kind = tuple[torch.dtype, torch.Size] | None  # a tensor's dtype and shape
_WIDE = ("x", "data", "out")  # the arguments that move 8 or 16 bytes at a time


class _Cover(NamedTuple):
    """A launch with a program for each tile."""

    spec: Spec
    grid: Grid
    down: int
    across: int


def _kinds(tensors: tuple[Tensor | None, ...]) -> list[Kind]:
    return [None if tensor is None else (tensor.dtype, tensor.shape) for tensor in tensors]


def _views(names: str, kinds: tuple[Kind, ...]) -> dict[str, View | None]:
    pairs = zip(names.split(), kinds, strict=True)
    return {name: kind and view(kind[0], *[None] * len(kind[1]), aligned=name in _WIDE) for name, kind in pairs}


def _cover(
    name: str, card: Card, tile: Tile, shape: tuple[int, ...], arguments: Mapping[str, Argument], **constants: Any
) -> _Cover:
    spec = Spec(
        f"{_KERNELS}.{name}:{name}",
        card.arch,
        {**arguments, "row_tiles": "int32", "column_tiles": "int32"},
        constants=dict(constants, ROWS=tile.rows, COLUMNS=tile.columns),
        options=dict(num_warps=tile.warps),
    )
    down, across = ceil_div(shape[-2], tile.rows), ceil_div(shape[-1], tile.columns)
    return _Cover(spec, ((shape[0] if len(shape) == 3 else 1) * down * across, 1, 1), down, across)


def _tile(card: Card, tiles: tuple[Tile, Tile], elements: int, columns: int) -> Tile:
    return tiles[elements >= LARGE_PER_SM * card.sm_count and columns >= tiles[1].columns]


@functools.lru_cache(4096)  # by shape, which spares a call even the grid's arithmetic
def _choose_quantize(card: Card, format: str, layout: str, is_gated: bool, *kinds: Kind) -> _Cover:
    x, data, scales, *_ = kinds
    assert x and data
    dtype, (*groups, rows, columns) = data
    if format in FP4_FORMATS:
        columns *= 2
    whole = columns % 16 == 0
    if scales and layout != "linear":
        rows, columns = scales[1][-2], scales[1][-1] * BLOCK_SIZES[format]
    tiles = GATED_TILES if is_gated else QUANTIZE_TILES
    tile = SQUARE_TILE if format == "fp8_128x128" else _tile(card, tiles, x[1].numel(), columns)
    views = _views("x data scales factor global_scale counts needed_rows", kinds)
    most = 6.0 if format in FP4_FORMATS else torch.finfo(dtype).max
    block = 128 * 128 if format == "fp8_128x128" else BLOCK_SIZES.get(format, 0)
    constants = dict(FORMAT=format, LAYOUT=layout, MOST=most, BLOCK=block, GATED=is_gated, WHOLE=whole)
    arguments: dict[str, Argument] = {**views, "is_inverse": "int32", "errors": "int64"}
    return _cover("quantize", card, tile, (*groups, rows, columns), arguments, **constants)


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
    x, _, _, _, _, counts, _ = tensors
    if x.numel():
        spec, grid, down, across = _choose_quantize(gpu.card, format, layout, is_gated, *_kinds(tensors))
        errors = 0 if counts is None else gpu.error_record("quantize")
        gpu.launch(spec, grid, *tensors, int(is_inverse), errors, down, across)


@functools.lru_cache(4096)
def _choose_dequantize(card: Card, format: str, layout: str, *kinds: Kind) -> _Cover:
    assert kinds[-1]
    _, shape = kinds[-1]
    tile = _tile(card, DEQUANTIZE_TILES, shape.numel(), shape[-1])
    arguments: dict[str, Argument] = {**_views("data scales factor indptr out", kinds), "skipped_rows": "int32"}
    constants = dict(FORMAT=format, LAYOUT=layout, BLOCK=BLOCK_SIZES.get(format, 0), WHOLE=shape[-1] % 8 == 0)
    return _cover("dequantize", card, tile, shape, arguments, **constants)


def _dequantize(gpu: Gpu, tensors: tuple[Any, ...], format: str, layout: str, skipped_rows: int) -> None:
    if tensors[-1].numel():
        spec, grid, down, across = _choose_dequantize(gpu.card, format, layout, *_kinds(tensors))
        gpu.launch(spec, grid, *tensors, skipped_rows, down, across)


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
    _dequantize(gpu, (data, scales, factor, None, out), format, layout, 0)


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
    _dequantize(gpu, (data, scales, None, indptr, out), format, layout or "linear", first_row)


@functools.lru_cache(256)
def _choose_rearrange(card: Card, dtype: torch.dtype, shape: torch.Size, layout: str) -> _Cover:
    is_wide = layout == "linear" and shape[-1] * dtype.itemsize % 16 == 0
    rows = view(dtype, None, None, None, aligned=is_wide)
    arguments: dict[str, Argument] = dict(x=rows, out=rows, piles="int32", depth="int32")
    run = 16 // dtype.itemsize if is_wide else 1
    return _cover("rearrange", card, REARRANGE_TILES[is_wide], shape, arguments, LAYOUT=layout, RUN=run)


def rearrange(gpu: Gpu, x: Tensor, out: Tensor, order: str | None, layout: str) -> None:
    if x.numel():
        piles = {None: (1, 1), "interleave": (2, x.shape[1] // 2), "shuffle16": (8, 2), "shuffle32": (8, 4)}[order]
        spec, grid, down, across = _choose_rearrange(gpu.card, x.dtype, out.shape, layout)
        gpu.launch(spec, grid, x, out, *piles, down, across)
