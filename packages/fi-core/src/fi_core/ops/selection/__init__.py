"""The k largest scores of each row: as values and indices, or as places in a ragged or paged cache."""

import enum

import torch
from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, INDICES, check_integer, check_or_allocate, check_shape, check_tensor
from fi_core.operator import Operator
from fi_core.ops.selection import launch, reference

__all__ = ["TopKTieBreak", "top_k", "top_k_page_table_transform", "top_k_ragged_transform"]

_select = Operator("select", reference=reference.select, launcher=launch.select, writes=["values", "indices", "mapped"])


class TopKTieBreak(enum.IntEnum):
    """Which indices win a tie at the cut. `NONE` acts as `SMALL`."""

    NONE = 0
    SMALL = 1
    LARGE = 2


def _last_wins(tie_break: int) -> bool:
    return check_integer("tie_break", tie_break, 0, 2) == 2


def _check_per_row(rows: int, **optional: Tensor | None) -> None:
    for name, value in optional.items():
        if value is not None:
            check_shape(name, value, INDICES, (rows,))


@public
def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values of each row and their int64 indices. NaN ranks as `-inf`.

    They come in order of index or, if `sorted`, largest first and then by index.
    """
    rows, width = check_tensor("input", input, FLOATS, 2)
    k = check_integer("k", k, 0, width)
    values, indices = input.new_empty(rows, k), input.new_empty(rows, k, dtype=torch.int64)
    _select(input, None, None, _last_wins(tie_break), None, None, None, None, 1, k, bool(sorted), values, indices, None)
    return values, indices


@public
def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """Select the `k` largest of the `lengths[i]` scores from `input[i, row_starts[i]]`, and return their cache slots.

    The slot of score `j` is `src_page_table[row_to_batch[i], s + j // page_size] * page_size + j % page_size`, where
    `s` is `page_table_row_starts[i]`, by default `row_starts[i]`. The result is int32 `[rows, k]`, in order of `j` and
    padded with -1. `out_raw_indices` gets `j`.
    """
    rows, _ = check_tensor("input", input, FLOATS, 2)
    table_shape = check_tensor("src_page_table", src_page_table, INDICES, 2)
    if row_to_batch is None and table_shape[0] < rows:
        raise ValueError(f"src_page_table has shape {tuple(table_shape)}, but needs {rows} rows, or row_to_batch")
    check_shape("lengths", lengths, INDICES, (rows,))
    _check_per_row(rows, row_to_batch=row_to_batch, row_starts=row_starts, page_table_row_starts=page_table_row_starts)
    k, page_size = check_integer("k", k, 0, 2**30), check_integer("page_size", page_size, 1, 2**30)
    out = check_or_allocate("out", out, torch.int32, (rows, k), input)
    if out_raw_indices is not None:
        check_shape("out_raw_indices", out_raw_indices, INDICES, (rows, k))
    table = src_page_table, row_to_batch, row_starts if page_table_row_starts is None else page_table_row_starts
    last_wins = _last_wins(tie_break)
    _select(input, row_starts, lengths, last_wins, None, *table, page_size, k, False, None, out_raw_indices, out)
    return out


@public
def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:
    """Select the `k` largest of the `lengths[i]` scores from `input[i, row_starts[i]]`.

    Score `j` of those gives `j + offsets[i]`. The result is int32 `[rows, k]`, in order of `j` and padded with -1.
    """
    rows, _ = check_tensor("input", input, FLOATS, 2)
    check_shape("offsets", offsets, INDICES, (rows,))
    check_shape("lengths", lengths, INDICES, (rows,))
    _check_per_row(rows, row_starts=row_starts)
    k = check_integer("k", k, 0, 2**30)
    out = input.new_empty(rows, k, dtype=torch.int32)
    _select(input, row_starts, lengths, _last_wins(tie_break), offsets, None, None, None, 1, k, False, None, None, out)
    return out
