"""Reads and writes of a tile of heads. Each of its rows is one head of one token."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_attention.kv_cache.kernels.slots import find_slot
from fi_core.kernels.formats import narrow
from fi_core.kernels.parts import at, report


class Stream(NamedTuple):
    """A tensor of heads, and where it goes. Any field may be None, but for the constants at the end."""

    source: Any
    out: Any
    cache: Any
    norm_weight: Any
    scale: Any  # of what the cache gets or, with no cache, of `out`
    ROTARY: Any  # how many of a head's first features turn
    ROWS: Any  # of a tile
    SIZE: Any  # of a head
    CACHE_COLUMN: Any  # where a head starts in the cache's


class Pages(NamedTuple):
    """Each token's place in the caches: `slots`, or else the other four."""

    slots: Any
    batch_indices: Any
    positions: Any
    kv_indices: Any
    kv_indptr: Any


@triton.jit
def columns_of(START: tl.constexpr, COUNT: tl.constexpr):
    """Padded to a power of 2. A thread keeps 8 in a run even for FP8, so that no value has to change threads."""
    WIDTH: tl.constexpr = triton.next_power_of_2(COUNT)
    columns = tl.arange(0, WIDTH)
    if WIDTH > 8:
        columns = tl.max_contiguous(columns, 8)
    return columns[None, :] + START, columns[None, :] < COUNT


@triton.jit
def _features(tensor, leading, head, columns, SIZE: tl.constexpr):
    """After the `leading` indices, a tensor has an axis of heads and one of features, or one axis for both."""
    if len(tensor.shape) == len(leading) + 1:
        pointers = at(tensor, leading) + (head * SIZE + columns).to(tl.int64) * tensor.stride[len(leading)]
    else:
        pointers = at(tensor, leading + (head, columns))  # noqa: RUF005
    return pointers


@triton.jit
def load(stream, token, head, is_read, START: tl.constexpr, COUNT: tl.constexpr):
    columns, inside = columns_of(START, COUNT)
    return tl.load(_features(stream.source, (token,), head, columns, stream.SIZE), is_read & inside, 0.0).to(tl.float32)


@triton.jit
def locate(stream, pages, token, is_token, errors):
    """Each row's page and its place there, and whether it has them."""
    if stream.cache is None:
        page, place, has_slot = token, token, is_token
    else:
        PAGE_SIZE: tl.constexpr = stream.cache.shape[1]
        count = stream.cache.shape[0]
        if pages.slots is None:
            page, place, has_slot = find_slot(
                token,
                is_token,
                pages.batch_indices,
                pages.positions,
                pages.kv_indices,
                pages.kv_indptr,
                count,
                PAGE_SIZE,
                errors,
            )
        else:
            slot = tl.load(at(pages.slots, (token,)), is_token, -1)
            page, place = slot // PAGE_SIZE, slot % PAGE_SIZE
            has_slot = (slot >= 0) & (page < count)
            report(errors, "slots", (slot != -1) & ~has_slot)
    return page, place, has_slot


@triton.jit
def store(stream, values, token, head, is_written, slot, START: tl.constexpr, COUNT: tl.constexpr):
    columns, inside = columns_of(START, COUNT)
    scaled = values if stream.scale is None else values * stream.scale
    if stream.cache is not None:
        page, place, has_slot = slot
        pointers = _features(stream.cache, (page, place), head, columns + stream.CACHE_COLUMN, stream.SIZE)
        tl.store(pointers, narrow(scaled, stream.cache), has_slot & inside)
    if stream.out is not None:
        pointers = _features(stream.out, (token,), head, columns, stream.SIZE)
        tl.store(pointers, narrow(scaled if stream.cache is None else values, stream.out), is_written & inside)
