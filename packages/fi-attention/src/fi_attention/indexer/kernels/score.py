"""Scores the keys that each query sees, for the top-k that follows.

The grid has a column of blocks for each query. The first checks its pages and tells the top-k how many scores to read,
and the others share its keys. Neighbouring queries of a request make one tile, which the first of them scores.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_attention.gqa.kernels.general.records import write_record
from fi_attention.gqa.kernels.general.requests import find_keys, has_bad_page, locate, read_span
from fi_attention.gqa.kernels.work import Keys
from fi_attention.indexer.kernels.pages import key_at, keys_in, scale_at
from fi_core.kernels.formats import widen
from fi_core.kernels.parts import Tensor, at, report, wait_for_inputs

AT_ONCE = tl.constexpr(512)  # requests or pages


class Span(NamedTuple):
    """Some of a request's keys."""

    origin: Any
    key_first: Any
    key_end: Any


@triton.jit
def _find_request(q_indptr, token, tokens, requests, errors):
    """A token's request and that request's rows. Padding has no rows, nor has any token after a bad `q_indptr`."""
    if q_indptr is None:
        q_len = tokens // requests
        return token // q_len, token - token % q_len, token - token % q_len + q_len
    else:
        # `requests` marks a bad entry. With a vector carried here, Triton 3.9 would load the keys byte by byte.
        owner = -1
        for start in tl.range(0, requests, AT_ONCE, num_stages=1):
            request = start + tl.arange(0, AT_ONCE)
            q_first, q_len, is_bad = read_span(q_indptr, request, request < requests, tokens)
            is_bad |= (request == 0) & (q_first != 0)
            owns = (q_first <= token) & (token < q_first + q_len)
            owner = tl.maximum(owner, tl.max(tl.where(is_bad, requests, tl.where(owns, request, -1))))
        is_owned = (owner >= 0) & (owner < requests)
        first, count, _ = read_span(q_indptr, owner, is_owned, tokens)
        report(errors, "q_indptr", owner == requests)
        return tl.where(is_owned, owner, 0), first, first + count


@triton.jit
def _operand(x):
    """Cards without FP8 get bytes, and multiply in fp16."""
    if x.dtype == tl.uint8:
        x = widen(x, tl.float16)
    return x


@triton.jit
def _score_span(
    q, weights, cache, keys, span, token, count, scores, row,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Keys are the product's rows, so a thread sums over heads in its own registers, and no key affects another."""
    SIZE: tl.constexpr = q.shape[2]
    IS_IN_ONE_PAGE: tl.constexpr = keys_in(cache.shape[1], SIZE) % KEYS == 0
    pair, features, query = tl.arange(0, QUERIES * HEADS), tl.arange(0, SIZE)[None, :], tl.arange(0, QUERIES)[None, :]
    tokens, heads = token + pair // HEADS, pair % HEADS
    present = (pair < count * HEADS) & (heads < q.shape[1])
    queries = _operand(tl.load(at(q, (tokens[:, None], heads[:, None], features)), present[:, None], 0.0))
    factors = tl.load(at(weights, (tokens, heads)), present, 0.0)
    for first in tl.range(span.key_first, span.key_end, KEYS, num_stages=STAGES):
        key = first + tl.arange(0, KEYS)
        wanted = first + tl.arange(0, 1 if IS_IN_ONE_PAGE else KEYS)
        page, place = locate(keys, span.origin, wanted, wanted < span.key_end)
        place = place.to(tl.int32)
        if IS_IN_ONE_PAGE:
            place += tl.arange(0, KEYS)[:, None]
        is_page = (page >= 0) & (page < cache.shape[0])
        tile = tl.load(key_at(cache, page, place, features, SIZE).to(q.ptr.dtype), is_page)
        scales = tl.load(scale_at(cache, page, place, SIZE), is_page)
        products = tl.maximum(tl.dot(_operand(tile), queries.T), 0.0, propagate_nan=tl.PropagateNan.ALL)
        sums = tl.sum(tl.reshape(products * factors[None, :], (KEYS, QUERIES, HEADS)), 2)
        tl.store(at(scores, (row + query, key[:, None])), sums * scales, query < count)


@triton.jit
def score_keys(
    q, cache, weights, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, scores, rows,
    errors, requests, first_token, max_kv_len, top_k,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, LEAST_SHARE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Row `i` of `scores` and of `rows` belongs to the token `first_token + i`."""
    PAGE_SIZE: tl.constexpr = keys_in(cache.shape[1], q.shape[2])
    slots = Tensor(cache.ptr, (cache.shape[0], PAGE_SIZE), cache.stride)
    keys = Keys(slots, kv_indptr, page_ids, last_page_len, kv_lens, errors)
    row, share, shares = tl.program_id(0), tl.program_id(1) - 1, tl.num_programs(1) - 1
    token = first_token + row
    wait_for_inputs()
    request, q_first, q_end = _find_request(q_indptr, token, q.shape[0], requests, errors)
    origin, kv_len, _ = find_keys(keys, request, token < q_end)
    report(errors, "max_kv_len", kv_len > max_kv_len)
    kv_len = tl.where(kv_len > max_kv_len, 0, kv_len)
    seen = tl.where(token < q_end, tl.maximum(kv_len - (q_end - 1 - token), 0), 0)

    if share < 0:
        seen = tl.where(has_bad_page(keys, Span(origin, 0, seen), False, AT_ONCE), 0, seen)
        if kv_indptr is None:
            write_record(rows, row, (seen, request, 0), True)
        else:
            write_record(rows, row, (seen, 0, tl.where(seen > 0, origin, 0)), True)
    elif (token - tl.maximum(q_first, first_token)) % QUERIES == 0:
        count = tl.minimum(tl.minimum(q_end - token, tl.num_programs(0) - row), QUERIES)
        end = tl.where(token < q_end, kv_len - (q_end - token - count), 0)
        length = tl.maximum(tl.cdiv(end, shares * KEYS) * KEYS, LEAST_SHARE)
        # A query that takes all its keys needs no scores.
        if (end > top_k) & (share * length < end):
            span = Span(origin, share * length, tl.minimum((share + 1) * length, end))
            _score_span(q, weights, cache, keys, span, token, count, scores, row, QUERIES, HEADS, KEYS, STAGES)
