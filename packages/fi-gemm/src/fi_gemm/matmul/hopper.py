"""The route through Hopper's kernel."""

import functools
import math
from typing import Any, NamedTuple

import torch

from fi_core import Card, Gpu, Spec, view
from fi_core.formats import FP4_FORMATS
from fi_core.gpu import Grid, is_aligned
from fi_core.jit.spec import Argument
from fi_core.sizes import ceil_div
from fi_gemm.matmul import general, schedule
from fi_gemm.matmul.kernels.tiling import Tiling
from fi_gemm.matmul.piece import GATED, UNSHAPED, Piece, Shaping, most_tiles

_MOST_TILES, _MOST_DEPTH = 1 << 21, 1 << 24  # that the kernel's quick division can count
_SCALE_BYTES = {None: 0, "fp8": 0, "mxfp4": 8, "nvfp4": 16}  # for each 128 bytes of a row; other formats have 4


class _Form(NamedTuple):
    """What the kernel's code depends on, besides its tiling."""

    x: torch.dtype
    w: torch.dtype
    out: torch.dtype
    x_rank: int
    w_rank: int
    w_scales_rank: int | None
    has_x_factor: bool
    has_w_factor: bool
    bias: torch.dtype | None
    shaping: tuple[bool, ...] | None
    grouping: str | None  # of a product whose tiles are listed
    is_gathered: bool
    pairing: str
    x_format: str | None
    w_format: str | None
    w_layout: str | None
    w_order: str | None
    activation: str | None
    is_constant: bool
    fits_fp16: bool
    batch_invariant: bool

    @property
    def is_grouped(self) -> bool:
        return self.x_rank == 3 or self.grouping is not None

    @property
    def is_blocked(self) -> bool:
        return self.w_rank == 3 + self.is_grouped

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED

    def serves(self, columns: int, depth: int) -> bool:
        if self.x is torch.float16 and self.w_format in ("mxfp4", "mxfp8") and not self.fits_fp16:
            return False
        # Gates meet their values in eights, so a shuffle must not mix the two kinds.
        run = 8 if self.pairing == "up_1" else {"shuffled": 32, "shuffled_64": 16}.get(self.w_order or "", 8)
        if self.is_gated and (columns % run or (self.pairing == "up_32" and self.is_blocked)):
            return False
        # Otherwise a lone row would count as aligned, and take another kernel than a batch.
        needs_whole_words = self.is_gathered or self.batch_invariant
        return 0 < depth < _MOST_DEPTH and not (needs_whole_words and depth * self.x.itemsize % 16)

    def operands(self, columns: int) -> schedule.Operands:
        w_format = self.w_format
        return schedule.Operands(
            8 * self.x.itemsize,
            4 if w_format in FP4_FORMATS else 8 * self.w.itemsize,
            _SCALE_BYTES.get(self.x_format, 4),
            _SCALE_BYTES.get(w_format, 4),
            promotes=self.x_format is not None or w_format in ("fp8_1x128", "fp8_128x128"),
            may_unswap=w_format == "fp8" or (w_format == "fp8_128x128" and not (self.is_gated and columns % 64)),
            is_out_wide=self.out.itemsize == 2 and columns % 8 == 0 and not self.batch_invariant,
            is_gathered=self.is_gathered,
            is_grouped=self.is_grouped,
        )


class _Launch(NamedTuple):
    spec: Spec
    grid: Grid
    tile_rows: int
    is_listed: bool


@functools.cache
def _spec(form: _Form, tiling: Tiling, is_out_wide: bool) -> Spec:
    def loose(dtype: torch.dtype | None, rank: int | None) -> Argument:
        return view(dtype, *[None] * rank, aligned=False) if dtype and rank else None

    shaping = zip(Shaping._fields, form.shaping or UNSHAPED, strict=True)
    arguments: dict[str, Argument] = dict(
        x=view(form.x, *[None] * form.x_rank),
        w=view(form.w, *[None] * form.w_rank),
        out=view(form.out, *[None] * form.x_rank, aligned=is_out_wide),
        x_scales=loose(torch.float32, form.x_rank if "128" in (form.x_format or "") else None),
        w_scales=loose(torch.float32 if "128" in (form.w_format or "") else torch.uint8, form.w_scales_rank),
        x_factor=loose(torch.float32, form.has_x_factor),
        w_factor=loose(torch.float32, 2 * form.has_w_factor),
        bias=loose(form.bias, 1 + form.is_grouped),
        **{name: loose(torch.float32, is_given is True) for name, is_given in shaping},
        tile_list=view(torch.int32, None, 4) if form.grouping else None,
        row_ids=loose(torch.int32, form.is_gathered),
    )
    names = "x_format", "w_format", "w_layout", "w_order", "activation"
    constants: dict[str, int | str] = {name: getattr(form, name) or "" for name in names}
    constants |= dict(pairing=form.pairing if form.is_gated else "", is_blocked=form.is_blocked)
    constants |= dict(starts_early=form.is_constant and not form.grouping, is_out_wide=is_out_wide, **tiling._asdict())
    return Spec("fi_gemm.matmul.kernels.hopper.kernel:Product", 90, arguments, constants, compiler="cute")


@functools.lru_cache(4096)
def _schedule(
    card: Card, out_shape: torch.Size, depth: int, groups: int, likely_rows: int, tile_rows: int, *kinds: Any
) -> _Launch | None:
    form, (rows, columns) = _Form(*kinds), out_shape[-2:]
    if not form.serves(columns, depth):
        return None
    operands, width = form.operands(columns), columns << form.is_gated
    sizes = schedule.Sizes(groups, likely_rows or out_shape[:-1].numel(), width, depth, form.grouping, tile_rows)
    way = (schedule.choose_invariant if form.batch_invariant else schedule.choose)(card, operands, sizes)
    if way is None:
        return None
    tiling, parts = way
    down = most_tiles(rows, groups, form.grouping == "ragged", tiling.tile_rows)
    clusters = down * ceil_div(width, tiling.features * tiling.x_sharers)
    if clusters >= _MOST_TILES:
        return None
    if tiling.is_persistent:
        clusters, parts = min(clusters, card.sm_count // tiling.sharers), tiling.sharers
    spec = _spec(form, tiling, operands.is_out_wide)
    return _Launch(spec, (clusters, parts, 1), tiling.tile_rows, bool(form.grouping))


def _launch_for(card: Card, piece: Piece) -> _Launch | None:
    (
        x, w, out, _, w_scales, x_factor, w_factor, bias, indptr, counts, weight_ids, x_format, w_format, w_layout,
        w_order, activation, w_constant, w_fits_fp16, batch_invariant, _, all_rows, tiles, tile_rows, row_ids, pairing,
        shaping,
    ) = piece  # fmt: skip
    grouping, x_shape = "masked" if counts is not None else None if weight_ids is None else "even", x.shape
    return _schedule(
        card, out.shape, x_shape[-1], piece.groups, 0 if tiles is None else all_rows, tile_rows,
        x.dtype, w.dtype, out.dtype, len(x_shape), w.ndim, None if w_scales is None else w_scales.ndim,
        x_factor is not None, w_factor is not None, None if bias is None else bias.dtype,
        None if shaping is UNSHAPED else tuple([number is not None for number in shaping]),
        grouping if indptr is None and tiles is None else "ragged", row_ids is not None, pairing,
        x_format, w_format, w_layout, w_order, activation, w_constant, w_fits_fp16, batch_invariant,
    )  # fmt: skip


def _can_read(piece: Piece) -> bool:
    """Whether the weight's strides suit the kernel, beyond the alignment that launching it tests."""
    w, scales = piece.w, piece.w_scales
    if w.stride()[-1] != 1 or not (w.is_contiguous() or (w.ndim < 4 and piece.pairing != "up_32")):
        return False
    if scales is None or scales.itemsize == 4:
        return True
    *outer, inner = scales.stride()
    return inner == 1 and math.gcd(scales.data_ptr(), *outer) % 4 == 0


def choose_tile_rows(gpu: Gpu, piece: Piece) -> int | None:
    launch = _launch_for(gpu.card, piece)
    return launch.tile_rows if launch and _can_read(piece) and gpu.has(launch.spec) else None


def multiply(gpu: Gpu, piece: Piece) -> bool:
    """Returns False, having written nothing, if the product needs the general kernel."""
    launch = _launch_for(gpu.card, piece)
    if launch is None or not (piece.w_constant or _can_read(piece)) or piece.out.stride()[-1] != 1:
        return False
    if piece.weight_ids is not None and not piece.w.numel():  # only then can rows have no weight
        return False
    if piece.batch_invariant and not is_aligned(piece.x):
        piece = piece._replace(x=piece.x.clone(memory_format=torch.contiguous_format))
    tiles = general.plan(gpu, piece, launch.tile_rows) if launch.is_listed else None
    return gpu.try_launch(launch.spec, launch.grid, *piece[:8], *piece.shaping, tiles, piece.row_ids)
