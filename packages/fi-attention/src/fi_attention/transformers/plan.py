"""Which keys each query sees, worked out once a step and read by every layer.

transformers hands only 4-D tensors from a mask function to the layers, through `generate`, `torch.compile` and moves
between devices. So a plan is an int32 tensor, and its shape holds the little that the host must know:

    [1, LISTED, B, 2 + keys]                a row's number, its count of visible keys, and those keys
    [1, SPANS or CAUSAL, window + 1, words] five tables of 2 B entries, then any bit mask; the middle axes are expanded

A batch's rows lie apart in the cache, whereas ragged requests adjoin. So in the tables, a request with no queries owns
each gap between two rows' keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_attention.bits import packbits
from fi_attention.gqa.batch import Batch
from fi_attention.gqa.mask import Mask
from fi_core.sizes import ceil_div

_LISTED, _SPANS, _CAUSAL = 1, 2, 3
_TABLES = 5


class Sight(NamedTuple):
    """The arguments of `attention` that a plan stands for."""

    batch: Batch
    mask: Mask | None = None
    window: int | None = None


def plan_spans(
    bounds: Tensor, queries: int, diagonal: int | Tensor | None = None, window: int = 0, visible: Tensor | None = None
) -> Tensor:
    """Row `b` sees the keys from `bounds[b, 0]` up to `bounds[b, 1]`, and of those only `visible [B, queries, keys]`.

    With `diagonal`, the key at which the first query sits, attention is causal and `window` counts the query too.
    """
    entry = torch.arange(bounds.numel(), dtype=torch.int32, device=bounds.device)
    rows_before, bits, row_bytes = (entry + 1) // 2, entry[:0], 0
    if visible is not None:
        flags = visible.flatten(1)
        row_bytes = 4 * ceil_div(flags.shape[1], 32)
        bits = packbits(torch.nn.functional.pad(flags, (0, 8 * row_bytes - flags.shape[1])), "little").view(torch.int32)
    diagonals = torch.zeros_like(entry) + (0 if diagonal is None else diagonal)
    words = torch.cat(
        [bounds.flatten().int(), entry // 2, rows_before * queries, diagonals, rows_before * row_bytes, bits]
    )
    return words.expand(1, _SPANS if diagonal is None else _CAUSAL, window + 1, -1)


def all_keys(rows: int, keys: int, device: torch.device | str) -> Tensor:
    """As the `bounds` of `plan_spans`."""
    return (torch.arange(2, device=device) * keys).expand(rows, 2)


def plan_visible(visible: Tensor, diagonal: int | Tensor | None = None, is_bad: Tensor | None = None) -> Tensor:
    """For any `[B, queries, keys]` flags. A `diagonal` promises that they are causal, which lets tiles be skipped.

    A row that `is_bad [B, 1]` gets a negative length, which the kernels report as they do any bad index.
    """
    rows, queries, keys = visible.shape

    def spoil(lengths: Tensor) -> Tensor:
        return lengths if is_bad is None else lengths.masked_fill(is_bad, -1)

    if queries > 1:
        start, end = all_keys(rows, keys, visible.device).chunk(2, 1)
        return plan_spans(torch.cat([start, spoil(end)], 1), queries, diagonal, visible=visible)
    # One query's keys are a page table of page size 1. The hidden ones are then never read.
    counts = visible[:, 0].cumsum(1, dtype=torch.int32)
    index = torch.arange(max(rows, keys), dtype=torch.int32, device=visible.device)
    listed = torch.searchsorted(counts, index[:keys].repeat(rows, 1), right=True, out_int32=True)
    return torch.cat([index[:rows, None], spoil(counts[:, -1:]), listed], 1)[None, None]


def read_plan(plan: Tensor, rows: int, queries: int, keys: int, pitch: int) -> Sight:
    """For a cache in which row `b` has its first key at `b * pitch`."""
    _, kind, height, width = plan.shape
    header = 2 * rows * _TABLES
    if plan.shape == (1, _LISTED, rows, 2 + keys):
        table = plan[0, 0]
        listed = table[:, 2:] if rows == 1 else table[:, 2:].add(table[:, :1], alpha=pitch)
        return Sight(Batch.from_table(listed, table[:, 1]))
    if kind not in (_SPANS, _CAUSAL) or width not in (header, header + rows * ceil_div(queries * keys, 32)):
        raise ValueError(
            f"attention_mask has dtype torch.int32 and shape {tuple(plan.shape)}, but must be boolean, floating, or "
            f"made by transformers for {rows} rows of {queries} queries and {keys} keys"
        )
    words = plan[0, 0, 0]
    bounds, owners, q_indptr, diagonals, bit_indptr = words[:header].view(_TABLES, -1).unbind()
    batch = Batch.ragged(bounds if rows == 1 else bounds.add(owners, alpha=pitch), q_indptr)
    # Blocks of one are the causal rule, with queries that need not end where their keys do.
    blocks = (1, diagonals[:-1], bounds[:-1]) if kind == _CAUSAL else (None, None, None)
    bits = (words[header:].view(torch.uint8), bit_indptr) if width > header else (None, None)
    return Sight(batch, Mask(*blocks, *bits), height - 2 if height > 1 else None)
