"""The experts on the GPU: a sort of the slots, two products over one tile list, and the weighted sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import Gpu
from fi_core.checks import MAX_COUNT, check_size
from fi_core.sizes import ceil_div
from fi_gemm.parts import (
    MULTIPLIED_AS_FP8,
    Piece,
    Shaping,
    choose_tile_rows,
    most_tiles,
    multiply,
    quantize_rows,
    widen,
)
from fi_moe.experts import slots
from fi_moe.experts.reference import inner_formats

_SCRATCH_BYTES = 900 * 10**6


class _Layer(NamedTuple):
    """What every piece of tokens shares."""

    up: Piece
    down: Piece
    hidden_layout: str | None
    x_format: str | None  # to which the first product's input is quantised
    mid_format: str | None  # and the second's
    mid_dtype: torch.dtype  # in which the first product stores it
    mid_width: int
    width: int
    first_expert: int
    local_experts: int
    total_experts: int


def experts(
    gpu: Gpu,
    hidden: Tensor,
    hidden_scales: Tensor | None,
    hidden_factor: Tensor | None,
    hidden_format: str | None,
    hidden_layout: str | None,
    ids: Tensor,
    weights: Tensor,
    w1: Tensor,
    w1_scales: Tensor | None,
    w1_factor: Tensor | None,
    b1: Tensor | None,
    w2: Tensor,
    w2_scales: Tensor | None,
    w2_factor: Tensor | None,
    b2: Tensor | None,
    alpha: Tensor | None,
    beta: Tensor | None,
    limit: Tensor | None,
    gate_factor: Tensor | None,
    mid_factor: Tensor | None,
    out_factor: Tensor | None,
    w_format: str | None,
    w1_layout: str | None,
    w2_layout: str | None,
    w1_order: str | None,
    w2_order: str | None,
    pairing: str,
    activation: str,
    first_expert: int,
    w_constant: bool,
    w_fits_fp16: bool,
    out: Tensor,
    slot_rows: Tensor | None,
    out_dtype: torch.dtype,
    is_summed: bool,
    weights_on_input: bool,
    batch_invariant: bool,
    total_experts: int | None,
) -> None:
    """With T tokens, k slots for each and E local experts. Tensors may have any strides. Only T may be 0.

    hidden          `[T, H]`, or `[T, H/2]` in FP4. Its scales, format and layout are those of a product's `x`, and its
                    factor is `[1]`. `reference.inner_formats` says what is quantised before each product.
    ids, weights    `[T, k]`: int16, int32 or int64, and any float. Ids packed with their weights come as two views.
                    A slot counts only if `first_expert <= id < first_expert + E`, whatever its weight holds.
    w1, w2          `[E, 2I, H]` (`[E, I, H]` for "relu2") and `[E, H, I]`, or in blocks, with one more axis. Their
                    scales, factors, biases, layouts and orders, `pairing`, `activation`, `w_constant` and
                    `w_fits_fp16` are as in a `Piece`.
    alpha, beta, limit, gate_factor, mid_factor
                    The first product's `Shaping`, in its order. `out_factor` is the second's.
    out             `[T, H]` if `is_summed`: the fp32 sum over a token's slots, in their order. It may be `hidden`.
                    Otherwise `[T * k, H]`: unweighted rows, sorted by expert and then by slot. Long inputs may be
                    sorted in pieces. Rows that no slot names hold anything.
    slot_rows       Only if not `is_summed`: int32 `[T, k]`, each slot's row of `out`, or -1.
    weights_on_input
                    With k = 1 and "fp8" states: the weight multiplies the token, and not its result.
    total_experts   On all ranks. It only tells how many rows to choose the tiles for.
    """
    if hidden.dtype is torch.float32:
        raise ValueError("hidden has dtype torch.float32, but on a GPU needs torch.bfloat16 or torch.float16")
    if not is_summed and weights.device != hidden.device:  # no kernel reads them, so none would refuse them
        raise ValueError(f"weights is on {weights.device}, but must be on {hidden.device}")
    (tokens, top_k), width = ids.shape, out.shape[1]
    if not tokens:
        return
    if weights_on_input:
        hidden_scales = weights.float().expand(tokens, ceil_div(width, 128))
    # Each piece of tokens puts its own tensors in the place of `hidden` and `out`.
    up = Piece(
        hidden, w1, out, hidden_scales, w1_scales, hidden_factor, w1_factor, b1,
        x_format="fp8_1x128" if weights_on_input else hidden_format, w_format=w_format, w_layout=w1_layout,
        w_order=w1_order, activation=activation, w_constant=w_constant, w_fits_fp16=w_fits_fp16,
        batch_invariant=batch_invariant, pairing=pairing, shaping=Shaping(alpha, beta, limit, gate_factor, mid_factor),
    )  # fmt: skip
    down = Piece(
        hidden, w2, out, None, w2_scales, None, w2_factor, b2, w_format=w_format, w_layout=w2_layout, w_order=w2_order,
        w_constant=w_constant, w_fits_fp16=w_fits_fp16, batch_invariant=batch_invariant,
        shaping=Shaping(out_factor=out_factor),
    )  # fmt: skip
    x_format, mid_format = inner_formats(hidden_format, w_format)
    mid_dtype = out_dtype if mid_format else torch.bfloat16 if hidden_format else hidden.dtype
    w1_shape = w1.shape
    count, mid_width = w1_shape[0], w1_shape[-2] >> up.is_gated
    layer = _Layer(
        up, down, hidden_layout, x_format, mid_format, mid_dtype, mid_width, width, first_expert, count,
        total_experts or count,
    )  # fmt: skip
    step = _tokens_at_once(layer, tokens, top_k)
    if step == tokens:
        return _run(gpu, layer, 0, ids, None if weights_on_input else weights, out, slot_rows)
    check_size("routing.ids", tokens * top_k, "entries", MAX_COUNT)
    for first in range(0, tokens, step):
        window = slice(first, first + step)
        _run(
            gpu, layer, first, ids[window], None if weights_on_input else weights[window],
            out[window] if is_summed else out[first * top_k : window.stop * top_k],
            None if slot_rows is None else slot_rows[window],
        )  # fmt: skip


def _tokens_at_once(layer: _Layer, tokens: int, top_k: int) -> int:
    """For pieces of equal size, since a short last one would read every expert for little work."""
    mid_bytes = layer.mid_width * (layer.mid_dtype.itemsize + bool(layer.mid_format))
    slot_bytes = mid_bytes + layer.width * layer.down.out.itemsize
    most = min(_SCRATCH_BYTES // (top_k * slot_bytes + 2 * layer.width), slots.MOST_SLOTS // top_k)
    return ceil_div(tokens, ceil_div(tokens, max(most, 1)))


def _run(
    gpu: Gpu, layer: _Layer, first: int, ids: Tensor, weights: Tensor | None, out: Tensor, slot_rows: Tensor | None
) -> None:
    """One piece, from token `first`. Without `slot_rows`, `out` gets the sum."""
    (tokens, top_k), count = ids.shape, layer.local_experts
    rows = tokens * top_k
    likely_rows = ceil_div(rows * count, layer.total_experts)
    x, x_scales, x_format = _first_input(gpu, layer, first, tokens)
    mid = gpu.scratch(out, rows, layer.mid_width, dtype=layer.mid_dtype)
    row_ids = gpu.scratch(out, rows, dtype=torch.int32)
    up = layer.up._replace(
        x=x, out=mid, x_scales=x_scales, x_format=x_format, all_rows=likely_rows, tiles=ids, row_ids=row_ids
    )
    tile_rows = choose_tile_rows(gpu, up)  # for which any tensor may stand for the list
    tiles = gpu.scratch(out, 1 + most_tiles(rows, count, True, tile_rows), 4, dtype=torch.int32)
    places = gpu.scratch(out, tokens, top_k, dtype=torch.int32) if slot_rows is None else slot_rows
    first_row = 0 if slot_rows is None else first * top_k
    slots.sort(gpu, ids, layer.first_expert, count, tile_rows, first_row, places, row_ids, tiles)
    multiply(gpu, up._replace(tiles=tiles, tile_rows=tile_rows))

    # Rows that no tile covers hold anything. Some are quantised too, each by itself, and then never read.
    used_rows = tiles[0, 2:3] if layer.mid_format and likely_rows < rows else None
    x, x_scales = _quantize(gpu, mid, layer.mid_format, False, used_rows) if layer.mid_format else (mid, None)
    results = gpu.scratch(out, rows, layer.width, dtype=out.dtype) if slot_rows is None else out
    down = layer.down._replace(
        x=x, out=results, x_scales=x_scales, x_format=layer.mid_format, all_rows=likely_rows, tiles=tiles,
        tile_rows=tile_rows,
    )  # fmt: skip
    multiply(gpu, down)
    if slot_rows is None:
        slots.combine(gpu, results, places, weights, out)


def _first_input(gpu: Gpu, layer: _Layer, first: int, tokens: int) -> tuple[Tensor, Tensor | None, str | None]:
    """The data, scales and format in which the first product takes these tokens."""
    x, scales, format = layer.up.x, layer.up.x_scales, layer.up.x_format
    if format is not None and format not in MULTIPLIED_AS_FP8:
        wide = gpu.scratch(x, tokens, layer.width, dtype=torch.bfloat16)
        widen(gpu, x, scales, format, layer.hidden_layout, None, first, wide)
        return wide, None, None
    if tokens < x.shape[0]:
        x, scales = x[first : first + tokens], None if scales is None else scales[first : first + tokens]
    if layer.x_format:
        return *_quantize(gpu, x, layer.x_format, is_gathered=True), layer.x_format
    return x, scales, format


def _quantize(
    gpu: Gpu, x: Tensor, format: str, is_gathered: bool, count: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """A product reads one scale from each row of a tile at a time, so adjacent rows get adjacent scales."""
    (rows, width), dtype = x.shape, torch.float8_e4m3fn
    data, scales, blocks = gpu.scratch(x, rows, width, dtype=dtype), None, ceil_div(width, 128)
    if format == "fp8_1x128":
        scales = x.new_empty_strided((rows, blocks), (blocks, 1) if is_gathered else (1, rows), dtype=torch.float32)
    quantize_rows(gpu, x, data, scales, format, count)
    return data, scales
