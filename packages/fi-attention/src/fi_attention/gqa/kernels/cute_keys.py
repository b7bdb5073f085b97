"""Where a request's keys lie, for the CuTe DSL kernels. Every index is checked here before it is used."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from fi_attention.gqa.kernels.cute_sight import find_positions, floor_of
from fi_attention.gqa.kernels.work import MAX_KEYS
from fi_core.kernels.cute_parts import pick, report


class Request(NamedTuple):
    origin: Any
    kv_len: Any
    diagonal: Any  # the key at which its first query sits
    kv_offset: Any
    floor: Any  # no query sees a key before this one,
    end: Any  # or from this one on
    failed: Any


def has_slots(keys):
    """A table with no lengths lists the slot of each key, not the pages."""
    return keys.page_ids is not None and keys.kv_indptr is None and keys.kv_lens is None


def _find_keys(keys, request):
    """The origin and count of a request's keys, and whether it failed. A failed request has no keys."""

    def outside(name, value, low, high, applies=True):
        is_bad = ((value < low) | (value > high)) & applies
        report(keys.errors, name, is_bad)
        return is_bad

    # Reads cannot pass a report, so all come first.
    given, last = (None if table is None else table[request] for table in (keys.kv_lens, keys.last_page_len))
    if has_slots(keys):
        origin, length, failed = request, keys.page_ids.shape[1], Boolean(False)
    elif keys.page_ids is None and keys.kv_indptr is None:
        origin, length, failed = 0, keys.k.shape[0], Boolean(False)
    elif keys.kv_indptr is None:
        origin, length = request, given
        pages = cutlass.min(keys.page_ids.shape[1], MAX_KEYS // keys.k.shape[1])
        failed = outside("kv_lens", length, 0, pages * keys.k.shape[1])
    else:
        origin, end = keys.kv_indptr[request], keys.kv_indptr[request + 1]
        length, limit = end - origin, (keys.k if keys.page_ids is None else keys.page_ids).shape[0]
        failed = outside("kv_indptr", origin, 0, end) | outside("kv_indptr", end, 0, limit)
        if keys.page_ids is not None:
            page_size = keys.k.shape[1]
            failed |= outside("kv_indptr", length, 0, MAX_KEYS // page_size)
            if given is None:
                failed |= outside("last_page_len", last, 0, page_size, (length > 0) & ~failed)
                length = pick(length > 0, (length - 1) * page_size + last, 0)
            else:
                length, failed = given, failed | outside("kv_lens", given, 0, length * page_size, ~failed)
    return Int32(origin), pick(failed, 0, length), failed


def find_request(keys, rule, request, q_len):
    origin, kv_len, failed = _find_keys(keys, request)
    diagonal, kv_offset, bad_offsets = find_positions(rule, request, q_len, kv_len, keys.errors)
    end = kv_len = pick(bad_offsets, 0, kv_len)
    if rule.q_offsets is not None:
        end = cutlass.min(cutlass.max(diagonal + q_len + rule.block - 1, 0), kv_len)
    floor = cutlass.min(floor_of(rule, diagonal), end)
    return Request(origin, kv_len, diagonal, kv_offset, floor, end, failed | bad_offsets)


def read_page(keys, origin, key):
    """The page or slot of a request's key, not yet checked, so that the read can be started early."""
    index = key if has_slots(keys) else Int32(Uint32(key) // keys.k.shape[1])
    return keys.page_ids[origin + index if cute.rank(keys.page_ids) == 1 else (origin, index)]


def is_bad_page(keys, page, applies=True):
    is_bad = ((page < 0) | (page >= keys.k.shape[0])) & applies
    report(keys.errors, "page_ids", is_bad)
    return is_bad
