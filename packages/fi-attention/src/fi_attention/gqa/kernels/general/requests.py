"""Where a request's keys lie. Every index is checked here before it is used.

A table of `page_ids` that comes with no lengths holds token slots: a row for each request, and an entry for each key.
"""

import triton
import triton.language as tl

from fi_attention.gqa.kernels import work
from fi_core.kernels.parts import at, report

MAX_KEYS, NO_SLOT = tl.constexpr(work.MAX_KEYS), tl.constexpr(-1)


@triton.jit
def read_span(indptr, request, present, limit):
    """`indptr[request]`, the distance to the next entry, and whether they leave `0..limit`."""
    start = tl.load(at(indptr, (request,)), present, 0)
    end = tl.load(at(indptr, (request + 1,)), present, 0)
    return start.to(tl.int32), (end - start).to(tl.int32), (start < 0) | (end < start) | (end > limit)


@triton.jit
def find_keys(keys, request, present):
    """The origin and count of the keys of a request, or of a vector of them. A failed request has no keys."""
    if keys.page_ids is None:
        if keys.kv_indptr is None:
            origin, length, failed = request * 0, tl.where(present, keys.k.shape[0], 0), tl.zeros_like(present)
        else:
            origin, length, failed = read_span(keys.kv_indptr, request, present, keys.k.shape[0])
            report(keys.errors, "kv_indptr", failed)
    elif keys.kv_indptr is None and keys.kv_lens is None:
        origin, length, failed = request, tl.where(present, keys.page_ids.shape[1], 0), tl.zeros_like(present)
    else:
        page_size = keys.k.shape[1]
        if keys.kv_indptr is None:
            origin, failed = request, tl.zeros_like(present)
            pages = tl.minimum(keys.page_ids.shape[1], MAX_KEYS // page_size)
        else:
            origin, pages, failed = read_span(keys.kv_indptr, request, present, keys.page_ids.shape[0])
            failed |= pages > MAX_KEYS // page_size
        # Reads cannot pass a report, so all come first.
        given = tl.load(at(keys.last_page_len if keys.kv_lens is None else keys.kv_lens, (request,)), present, 0)
        if keys.kv_indptr is not None:
            report(keys.errors, "kv_indptr", failed)
        if keys.kv_lens is None:
            is_bad = (pages > 0) & ((given < 0) | (given > page_size))
            length = tl.where(pages > 0, (pages - 1) * page_size + given.to(tl.int32), 0)
        else:
            length, is_bad = given.to(tl.int32), (given < 0) | (given > pages * page_size)
        report(keys.errors, "last_page_len" if keys.kv_lens is None else "kv_lens", is_bad & ~failed)
        failed |= is_bad
    return origin, tl.where(failed, 0, length), failed


@triton.jit
def _page_ids(page_ids, origin, index, present):
    if len(page_ids.shape) == 1:
        return tl.load(at(page_ids, (origin + index,)), present, 0)
    else:
        return tl.load(at(page_ids, (origin, index)), present, 0)


@triton.jit
def has_bad_page(keys, piece, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    """Checking a piece's pages first keeps the main loop free of checks, and warms the cache for it."""
    if SLOTS:
        step, least, limit = 1, NO_SLOT, tl.cast(keys.k.shape[0], tl.int64) * keys.k.shape[1]
    else:
        step, least, limit = keys.k.shape[1], 0, keys.k.shape[0]
    end = tl.cdiv(piece.key_end, step)
    outside = tl.zeros((BLOCK,), tl.int32)
    for first in tl.range(piece.key_first // step, end, BLOCK, num_stages=1):
        index = first + tl.arange(0, BLOCK)
        page = _page_ids(keys.page_ids, piece.origin, index, index < end)
        outside |= ((index < end) & ((page < least) | (page >= limit))).to(tl.int32)
    is_bad = tl.max(outside) != 0
    report(keys.errors, "slots" if SLOTS else "page_ids", is_bad)
    return is_bad


@triton.jit
def locate_slots(keys, origin, key, present):
    """As `locate`, and which of the keys are not padding."""
    slot = _page_ids(keys.page_ids, origin, key, present)
    return ((slot // keys.k.shape[1])[:, None], (slot % keys.k.shape[1])[:, None]), present & (slot != NO_SLOT)


@triton.jit
def locate(keys, origin, key, present):
    """The leading indices of a vector of keys in k and v, as columns."""
    if keys.page_ids is None:
        return ((origin + key)[:, None],)
    else:
        # Unsigned division by a constant is cheaper.
        key, page_size = key.to(tl.uint32), tl.cast(keys.k.shape[1], tl.uint32)
        page = _page_ids(keys.page_ids, origin, (key // page_size).to(tl.int32), present)
        return page[:, None], (key % page_size)[:, None]
