"""The launches on either side of the products: from tokens' slots to rows sorted by expert, and back."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.checks import MAX_HELD, check_size
from fi_core.jit.spec import Argument
from fi_core.sizes import ceil_div, next_power_of_2

_KERNELS = "fi_moe.experts.kernels"


class Sorter(NamedTuple):
    run: int  # slots that a block sorts
    step: int  # slots that it counts at once, or 0 if a launch of its own counts them
    warps: int


SHORT, MIDDLING, LONG = Sorter(32, 128, 4), Sorter(32, 1024, 8), Sorter(512, 0, 8)
MOST_MIDDLING = 4096  # slots. Each block counts them all.
MOST_SLOTS = 1 << 17  # for one sort, whose time grows with their square
_MOST_CHOICES = 256  # of a token. The sum is unrolled over them.
_COUNTS_AT_ONCE = 4096  # more would need so many registers that one block fills an SM
_MOST_LISTERS = 16  # blocks that write the tile list
_NARROW, _WIDE = (256, 1), (1024, 2)  # the columns and warps of a block that sums
_WIDE_BLOCKS_PER_SM = 8  # from which wide blocks keep the GPU busy


@functools.cache
def _sort_specs(arch: int, sorter: Sorter, dtype: torch.dtype, top_k: int, experts: int) -> tuple[Spec, Spec, int]:
    """The two kernels, and the counts of a run."""
    check_size("w1", experts, "experts", MAX_HELD)
    check_size("routing.ids", top_k, "experts for each token", _MOST_CHOICES)
    bins = max(next_power_of_2(experts), 32)
    ids, counts = view(dtype, None, top_k, aligned=False), view(torch.int32, None, bins)
    share: dict[str, Argument] = dict(first_expert="int32", experts="int32")
    arguments: dict[str, Argument] = dict(ids=ids, counts=None if sorter.step else counts)
    arguments |= dict(slot_rows=view(torch.int32, None, top_k, aligned=False), row_ids=view(torch.int32, None))
    arguments |= dict(tiles=view(torch.int32, None, 4), **share, tile_rows="int32", first_row="int32")
    sizes, options = dict(RUN=sorter.run, BINS=bins), dict(num_warps=sorter.warps)
    step = sorter.step or ceil_div(_COUNTS_AT_ONCE, bins)
    return (
        Spec(f"{_KERNELS}.sort:count_runs", arch, dict(ids=ids, counts=counts, **share), sizes, options),
        Spec(f"{_KERNELS}.sort:sort_slots", arch, arguments, dict(sizes, STEP=step), options),
        bins,
    )


def sort(
    gpu: Gpu,
    ids: Tensor,
    first_expert: int,
    experts: int,
    tile_rows: int,
    first_row: int,
    slot_rows: Tensor,
    row_ids: Tensor,
    tiles: Tensor,
) -> None:
    """Fill `slot_rows`, in which rows count from `first_row`, and as much of `row_ids` and `tiles` as is used."""
    tokens, top_k = ids.shape
    slots = tokens * top_k
    sorter = SHORT if slots <= SHORT.step else MIDDLING if slots <= MOST_MIDDLING else LONG
    count, place, bins = _sort_specs(gpu.card.arch, sorter, ids.dtype, top_k, experts)
    runs, counts = ceil_div(slots, sorter.run), None
    if not sorter.step:
        counts = gpu.scratch(tiles, runs, bins, dtype=torch.int32)
        gpu.launch(count, (runs, 1, 1), ids, counts, first_expert, experts)
    listers = min(ceil_div(slots, 4 * tile_rows), _MOST_LISTERS)
    gpu.launch(
        place, (runs + listers, 1, 1), ids, counts, slot_rows, row_ids, tiles, first_expert, experts,
        tile_rows, first_row,
    )  # fmt: skip


@functools.cache
def _combine_spec(
    arch: int, block: tuple[int, int], top_k: int, width: int, dtype: torch.dtype, weights_dtype: torch.dtype | None
) -> Spec:
    arguments = dict(
        results=view(dtype, None, width),
        slot_rows=view(torch.int32, None, top_k, aligned=False),
        weights=None if weights_dtype is None else view(weights_dtype, None, top_k, aligned=False),
        out=view(dtype, None, width),
    )
    return Spec(f"{_KERNELS}.combine:combine", arch, arguments, dict(COLUMNS=block[0]), dict(num_warps=block[1]))


def combine(gpu: Gpu, results: Tensor, slot_rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
    (tokens, width), card = out.shape, gpu.card
    block = _WIDE if tokens * width >= _WIDE_BLOCKS_PER_SM * card.sm_count * _WIDE[0] else _NARROW
    weights_dtype = None if weights is None else weights.dtype
    spec = _combine_spec(card.arch, block, slot_rows.shape[1], width, out.dtype, weights_dtype)
    gpu.launch(spec, (tokens * ceil_div(width, block[0]), 1, 1), results, slot_rows, weights, out)
