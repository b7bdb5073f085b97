"""The route that serves every product on every GPU: Triton's kernel, after the planner where the groups need it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import Card, Gpu, Spec, view
from fi_core.checks import MAX_COUNT, check_size
from fi_core.formats import FP4_FORMATS
from fi_core.jit.spec import Argument
from fi_core.sizes import ceil_div, next_power_of_2
from fi_gemm.matmul.piece import Piece, Shaping

_KERNELS = "fi_gemm.matmul.kernels.general"
_GROUPS_IN_A_BLOCK = 32
_WIDENING_BYTES = 32768  # of shared memory, through which Triton may pass a widened tile
_WIDE = ("x", "w", "out")  # the tensors whose alignment matters
_TENSORS = (*_WIDE, "x_scales", "w_scales", "x_factor", "w_factor", "bias", "row_ids", *Shaping._fields)
_LABELS = ("X_FORMAT", "W_FORMAT", "W_LAYOUT", "W_ORDER", "ACTIVATION", "PAIRING")


class _Form(NamedTuple):
    """All that the kernel's code depends on. Sizes are read at run time."""

    tensors: tuple[tuple[torch.dtype, int] | None, ...]  # dtypes and ranks
    formats: tuple[str | None, ...]  # for each of the labels
    rows: int  # that a block has room for
    is_listed: bool
    is_transposed: bool  # w is given as [.., K, N]
    is_blocked: bool
    depth_step: int  # divides K
    width_step: int  # divides the width of the output


@functools.cache
def _planner(arch: int, *dtypes: torch.dtype | None) -> Spec:
    tables = (None if dtype is None else view(dtype, None, aligned=False) for dtype in dtypes)
    arguments: dict[str, Argument] = dict(zip(("indptr", "counts", "weight_ids"), tables, strict=True))
    arguments |= {"tiles": view(torch.int32, None, 4), "errors": "int64"}
    arguments |= dict.fromkeys(("groups", "weights", "all_rows", "first_row", "rows", "tile_rows"), "int32")
    return Spec(f"{_KERNELS}.planner:plan_tiles", arch, arguments, dict(GROUPS=_GROUPS_IN_A_BLOCK), dict(num_warps=4))


def plan(gpu: Gpu, piece: Piece, tile_rows: int) -> Tensor | None:
    """The list of the piece's tiles, with room for `piece.most_tiles(tile_rows)`. None if it needs no list."""
    if piece.tiles is not None or not piece.is_listed:
        return piece.tiles
    x, indptr, counts, weight_ids, groups = piece.x, piece.indptr, piece.counts, piece.weight_ids, piece.groups
    rows = x.shape[-2]
    tiles = gpu.scratch(x, 1 + piece.most_tiles(tile_rows), 4, dtype=torch.int32)
    spec = _planner(gpu.card.arch, *[None if table is None else table.dtype for table in (indptr, counts, weight_ids)])
    gpu.launch(
        spec, (ceil_div(groups, _GROUPS_IN_A_BLOCK), 1, 1), indptr, counts, weight_ids, tiles,
        gpu.error_record("grouped_matmul"), groups, piece.w.shape[0], piece.all_rows, piece.first_row, rows, tile_rows,
    )  # fmt: skip
    return tiles


@functools.cache
def _choose(card: Card, form: _Form) -> tuple[Spec, int]:
    """The kernel, and the columns of the output in its tile."""
    arguments: dict[str, Argument] = {
        name: kind and view(kind[0], *[None] * kind[1], aligned=name in _WIDE)
        for name, kind in zip(_TENSORS, form.tensors, strict=True)
    }
    arguments["tiles"] = view(torch.int32, None, 4) if form.is_listed else None
    x_format, w_format, *_, pairing = form.formats
    is_tall, is_summed_by_128 = form.rows >= 128, x_format is not None or "128" in (w_format or "")
    features = 128 if form.rows == 128 and not is_summed_by_128 else 64  # a second set of sums needs the registers
    depth = 128 if is_summed_by_128 or form.rows == 16 else 64
    stage_bytes = depth * (form.rows * (1 if x_format else 2) + features * (1 if w_format else 2))
    buffers = min((card.shared_bytes - _WIDENING_BYTES) // stage_bytes, 3)
    stages = buffers if 90 <= card.arch < 120 else buffers + 1  # elsewhere, Triton keeps one stage in registers
    constants: dict[str, int | str] = {label: name or "" for label, name in zip(_LABELS, form.formats, strict=True)}
    constants |= dict(IS_TRANSPOSED=form.is_transposed, IS_BLOCKED=form.is_blocked, DEPTH_STEP=form.depth_step)
    constants |= dict(WIDTH_STEP=form.width_step, ROWS=form.rows, FEATURES=features, DEPTH=depth)
    options = dict(num_warps=8 if is_tall else 4, num_stages=stages)
    spec = Spec(f"{_KERNELS}.product:product", card.arch, arguments, constants, options)
    return spec, features // 2 if pairing else features


def choose_tile_rows(piece: Piece) -> int:
    rows = piece.out.shape[-2] if piece.tiles is None else piece.all_rows
    typical = ceil_div(rows, piece.groups if piece.is_ragged else 1)
    return 64 if piece.batch_invariant else 16 if typical <= 16 else 64 if typical <= 64 else 128


@functools.lru_cache(4096)
def _steps(rows: int, depth: int, width: int, w_format: str | None, is_transposed: bool) -> tuple[int, int]:
    """Loads are 16 bytes wide only if the compiler knows that no row ends inside one."""
    check_size("x", rows, "rows", MAX_COUNT)
    check_size("x", depth, "columns", MAX_COUNT)
    check_size("out", width, "columns", MAX_COUNT)
    depth_step = 8 if w_format is None else 32 if w_format in FP4_FORMATS else 16
    width_step = 16 if is_transposed and w_format else 8
    return 1 if depth % depth_step else depth_step, 1 if width % width_step else width_step


def multiply(gpu: Gpu, piece: Piece) -> None:
    x, w, out, w_format = piece.x, piece.w, piece.out, piece.w_format
    (*groups, rows, depth), width = x.shape, out.shape[-1]
    is_blocked = w.ndim == (4 if groups or piece.is_ragged else 3)
    is_transposed = not is_blocked and w.stride(-2) == 1 and w.stride(-1) != 1
    tile_rows = piece.tile_rows or choose_tile_rows(piece)
    depth_step, width_step = _steps(rows, depth, width, w_format, is_transposed)

    tensors = (
        x, w.mT if is_transposed else w, out, piece.x_scales, piece.w_scales, piece.x_factor, piece.w_factor,
        piece.bias, piece.row_ids, *piece.shaping,
    )  # fmt: skip
    pairing = piece.pairing if piece.is_gated else None
    form = _Form(
        tuple([None if tensor is None else (tensor.dtype, tensor.ndim) for tensor in tensors]),
        (piece.x_format, w_format, piece.w_layout, piece.w_order, piece.activation, pairing),
        next_power_of_2(max(tile_rows, 16)), piece.is_listed, is_transposed, is_blocked,
        depth_step, width_step,
    )  # fmt: skip
    spec, columns = _choose(gpu.card, form)
    tiles = plan(gpu, piece, tile_rows)
    gpu.launch(spec, (piece.most_tiles(tile_rows) * ceil_div(width, columns), 1, 1), *tensors, tiles)
