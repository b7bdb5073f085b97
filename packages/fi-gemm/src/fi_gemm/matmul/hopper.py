"""The route through Hopper's kernel."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_core import Card, Gpu, Spec, view
from fi_core.formats import FP4_FORMATS
from fi_core.gpu import Grid
from fi_core.jit.spec import Argument
from fi_core.sizes import ceil_div
from fi_gemm.matmul import general, schedule
from fi_gemm.matmul.kernels.tiling import Tiling
from fi_gemm.matmul.piece import Piece, most_tiles

_MOST_TILES = 1 << 21  # that the kernel's quick division can count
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
    grouping: str | None  # of a product whose tiles are listed
    x_format: str | None
    w_format: str | None
    w_layout: str | None
    w_order: str | None
    activation: str | None
    is_constant: bool

    @property
    def is_grouped(self) -> bool:
        return self.x_rank == 3 or self.grouping is not None

    @property
    def is_blocked(self) -> bool:
        return self.w_rank == 3 + self.is_grouped

    def operands(self, columns: int) -> schedule.Operands:
        w_format, is_gated = self.w_format, self.activation is not None
        return schedule.Operands(
            8 * self.x.itemsize,
            4 if w_format in FP4_FORMATS else 8 * self.w.itemsize,
            _SCALE_BYTES.get(self.x_format, 4),
            _SCALE_BYTES.get(w_format, 4),
            promotes=self.x_format is not None or w_format in ("fp8_1x128", "fp8_128x128"),
            may_unswap=w_format == "fp8" or (w_format == "fp8_128x128" and not (is_gated and columns % 64)),
            stores_words=self.out.itemsize == 2 and columns % 8 == 0 and self.w_order != "shuffled",
        )


@functools.cache
def _spec(form: _Form, tiling: Tiling, stores_words: bool) -> Spec:
    def loose(dtype: torch.dtype | None, rank: int | None) -> Argument:
        return view(dtype, *[None] * rank, aligned=False) if dtype and rank else None

    arguments: dict[str, Argument] = dict(
        x=view(form.x, *[None] * form.x_rank),
        w=view(form.w, *[None] * form.w_rank),
        out=view(form.out, *[None] * form.x_rank, aligned=stores_words),
        x_scales=loose(torch.float32, form.x_rank if "128" in (form.x_format or "") else None),
        w_scales=loose(torch.float32 if "128" in (form.w_format or "") else torch.uint8, form.w_scales_rank),
        x_factor=loose(torch.float32, form.has_x_factor),
        w_factor=loose(torch.float32, 2 * form.has_w_factor),
        bias=loose(form.bias, 1 + form.is_grouped),
        tile_list=view(torch.int32, None, 4) if form.grouping else None,
    )
    names = "x_format", "w_format", "w_layout", "w_order", "activation"
    constants: dict[str, int | str] = {name: getattr(form, name) or "" for name in names}
    constants |= dict(is_blocked=form.is_blocked, starts_early=form.is_constant and not form.grouping)
    constants |= dict(stores_words=stores_words, **tiling._asdict())
    return Spec("fi_gemm.matmul.kernels.hopper.kernel:Product", 90, arguments, constants, compiler="cute")


@functools.lru_cache(4096)
def _launch_for(
    card: Card, x_shape: torch.Size, columns: int, groups: int, batch_invariant: bool, *kinds: Any
) -> tuple[Spec, Grid, int] | None:
    """The kernel, its grid and the rows of its tile. None if only the general kernel can do this."""
    form, (rows, depth) = _Form(*kinds), x_shape[-2:]
    if form.activation and (columns % 8 or form.is_blocked):
        return None
    if not depth or (form.x is torch.float16 and form.w_format in ("mxfp4", "mxfp8")):  # too wide a range for fp16
        return None
    operands, width = form.operands(columns), columns * (2 if form.activation else 1)
    sizes = schedule.Sizes(groups, x_shape[:-1].numel(), width, depth, form.grouping or "even")
    if batch_invariant:
        tiling, parts = schedule.invariant_tiling(card, operands), 1
    else:
        tiling, parts = schedule.choose(card, operands, sizes)
    down = most_tiles(rows, groups, form.grouping == "ragged", tiling.tokens)
    clusters = down * ceil_div(width, tiling.features * tiling.sharers)
    if clusters >= _MOST_TILES:
        return None
    if tiling.is_persistent:
        clusters, parts = min(clusters, card.sm_count // tiling.sharers), tiling.sharers
    return _spec(form, tiling, operands.stores_words), (clusters, parts, 1), tiling.tokens


def _holds_words(scales: Tensor) -> bool:
    *outer, inner = scales.stride()
    return scales.itemsize == 4 or (inner == 1 and not any(n % 4 for n in (scales.data_ptr(), *outer)))


def choose_tile_rows(gpu: Gpu, piece: Piece) -> int | None:
    return None


def multiply(gpu: Gpu, piece: Piece) -> bool:
    """Returns False, having written nothing, if the product needs the general kernel."""
    x, w, out, x_scales, w_scales, x_factor, w_factor, bias, indptr, counts, weight_ids, *kinds, invariant = piece[:18]
    if piece.tiles is not None:
        return False
    if not piece.w_constant and (w.stride(-1) != 1 or (w_scales is not None and not _holds_words(w_scales))):
        return False
    grouping = "ragged" if indptr is not None else "masked" if counts is not None else None
    launch = _launch_for(
        gpu.card, x.shape, out.shape[-1], piece.groups, invariant, x.dtype, w.dtype, out.dtype, x.ndim, w.ndim,
        None if w_scales is None else w_scales.ndim, x_factor is not None, w_factor is not None,
        None if bias is None else bias.dtype, grouping or (None if weight_ids is None else "even"), *kinds,
    )  # fmt: skip
    if launch is None or out.stride(-1) != 1 or not w.numel():
        return False
    spec, grid, tile_rows = launch
    tiles = general.plan(gpu, piece, tile_rows)
    return gpu.try_launch(spec, grid, x, w, out, x_scales, w_scales, x_factor, w_factor, bias, tiles)
