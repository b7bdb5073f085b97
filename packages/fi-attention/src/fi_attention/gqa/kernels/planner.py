"""Cuts a batch into pieces, from the lengths on the device, for either attention kernel.

A request's queries make tiles. If a few long tiles would leave workers idle, all tiles of the long requests are split
evenly by keys. Requests are listed longest piece first, so that short ones fill the end, and each request's pieces stay
together, so that they share its keys in L2. Every block derives the same totals, then writes its own requests' pieces.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_attention.gqa.kernels.records import PIECE_COUNT, TICKETS_TAKEN, UNSPLIT, write_record
from fi_attention.gqa.kernels.requests import Keys, find_keys, horizon_of, read_span
from fi_attention.gqa.kernels.work import Merge, Piece
from fi_core.kernels.parts import at, report, wait_for_inputs

BLOCK = tl.constexpr(128)
CHOICES = tl.constexpr(16)  # piece lengths that are tried, and classes by which requests are ordered
NO_LIMIT = tl.constexpr(2**30)
# Costs, in the time of one key tile.
PIECE_COST, PARTIAL_COST, MERGE_COST = tl.constexpr(0.5), tl.constexpr(1.0), tl.constexpr(2.0)


class Problem(NamedTuple):
    keys: Any
    q_indptr: Any
    requests: Any
    tokens: Any
    causal: Any
    tile_tokens: Any
    tile_keys: Any


class Request(NamedTuple):
    q_first: Any
    q_len: Any
    origin: Any
    kv_len: Any
    failed: Any
    bad_queries: Any
    tiles: Any
    longest: Any  # the key tiles that its last query tile visits
    cost: Any


@triton.jit
def _describe(problem, request, all_failed):
    """One more request, with no keys, owns the padding rows; after a bad `q_indptr` it owns all rows and fails."""
    trusted = tl.where(all_failed, -1, problem.requests)
    real, is_padding = request < trusted, request == problem.requests
    if problem.q_indptr is None:
        q_len = tl.where(real, problem.tokens // problem.requests, 0)
        q_first, bad_queries = request * q_len, request < 0
    else:
        q_first, q_len, bad_queries = read_span(problem.q_indptr, request, real, problem.tokens)
        used = tl.load(at(problem.q_indptr, (request,)), request == trusted, 0).to(tl.int32)
        q_first, q_len = tl.where(is_padding, used, q_first), tl.where(is_padding, problem.tokens - used, q_len)
        bad_queries |= (request == 0) & (q_first != 0)
    origin, kv_len, failed = find_keys(problem.keys, request, real)
    tiles = tl.cdiv(q_len, problem.tile_tokens)
    longest = tl.maximum(tl.cdiv(kv_len, problem.tile_keys), 1)
    first_end = tl.minimum(horizon_of(problem.tile_tokens - 1, q_len, kv_len, problem.causal), kv_len)
    cost = tiles * (longest + tl.maximum(tl.cdiv(first_end, problem.tile_keys), 1)).to(tl.float32) / 2
    return Request(q_first, q_len, origin, kv_len, failed | (request > trusted), bad_queries, tiles, longest, cost)


@triton.jit
def _choose_limit(problem, total_cost, heads, workers, slots):
    """The piece length, in key tiles, that ends soonest among a few around one worker's share. The first splits nothing."""
    choice = tl.arange(0, CHOICES)
    limit = tl.maximum(tl.ceil(total_cost * heads / workers * tl.exp2((5 - choice) / 5.0)), 2.0)
    limit = tl.where(choice == 0, NO_LIMIT, tl.minimum(limit, NO_LIMIT))
    pieces, partials, largest = (
        tl.zeros((CHOICES,), tl.float32),
        tl.zeros((CHOICES,), tl.float32),
        tl.zeros((CHOICES,), tl.float32),
    )
    for first in tl.range(0, problem.requests + 1, BLOCK, num_stages=1):
        found = _describe(problem, first + tl.arange(0, BLOCK), total_cost < 0)
        tiles, longest = found.tiles[None, :], tl.where(found.tiles > 0, found.longest, 1)[None, :]
        parts = tl.cdiv(longest, limit.to(tl.int32)[:, None]).to(tl.float32)
        pieces += tl.sum(tiles * parts, 1)
        partials += tl.sum(tl.where(parts > 1, tiles * parts, 0), 1)
        largest = tl.maximum(largest, tl.max(tl.ceil(longest / parts) + PIECE_COST + PARTIAL_COST * (parts > 1), 1))
    mean = (total_cost + PIECE_COST * pieces + PARTIAL_COST * partials) / pieces
    waves = pieces * heads / workers
    # Equal pieces waste the rest of their last wave; unequal ones fill it.
    idle = (tl.ceil(waves) - waves) * (mean / largest) * (mean / largest)
    finish = tl.maximum((waves + idle) * mean, largest) + MERGE_COST * (partials > 0)
    best = tl.argmin(tl.where(partials <= slots, finish, float("inf")), 0)
    return tl.sum(tl.where(choice == best, limit, 0)).to(tl.int32)


@triton.jit
def _divide(found, limit):
    """A request's parts for each tile, and its class: 0 for the longest pieces, in steps of a factor of 1.5."""
    parts = tl.cdiv(found.longest, limit)
    rank = (tl.log2(tl.cdiv(found.longest, parts).to(tl.float32)) * 1.7).to(tl.int32)
    return parts, tl.maximum(CHOICES - 1 - rank, 0)


@triton.jit
def _write_pieces(problem, found, parts, plan, first_piece, merges, first_merge, first_slot):
    for first in tl.range(0, found.tiles * parts, BLOCK, num_stages=1):
        index = first + tl.arange(0, BLOCK)
        present = index < found.tiles * parts
        part, tile = index // found.tiles, found.tiles - 1 - index % found.tiles
        query = tile * problem.tile_tokens
        q_first, q_count = found.q_first + query, tl.minimum(found.q_len - query, problem.tile_tokens)
        horizon = horizon_of(query, found.q_len, found.kv_len, problem.causal)
        visible = tl.maximum(tl.minimum(horizon + q_count - 1, found.kv_len), 0)
        step = tl.cdiv(tl.cdiv(visible, problem.tile_keys), parts) * problem.tile_keys
        key_first, key_end = tl.minimum(part * step, visible), tl.minimum((part + 1) * step, visible)
        slot = tl.where(parts > 1, first_slot + tile * parts + part, UNSPLIT)
        piece = Piece(q_first, q_count, found.origin, key_first, key_end, horizon, slot, found.failed)
        write_record(plan, 1 + first_piece + index, piece, present)
        merge = Merge(parts, slot, slot + 1, q_first, q_count)
        write_record(merges, first_merge + tile, merge, index < tl.where(parts > 1, found.tiles, 0))


@triton.jit
def plan_pieces(
    cache, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, plan, merges, errors,
    causal, requests, tokens, heads, workers, slots, tile_tokens, KEYS: tl.constexpr,
):  # fmt: skip
    keys = Keys(cache, kv_indptr, page_ids, last_page_len, kv_lens, errors)
    problem = Problem(keys, q_indptr, requests, tokens, causal, tile_tokens, KEYS)
    own_count = tl.cdiv(requests + 1, tl.num_programs(0))
    own_first = tl.program_id(0) * own_count
    wait_for_inputs()

    costs = tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, requests + 1, BLOCK, num_stages=1):
        found = _describe(problem, first + tl.arange(0, BLOCK), requests < 0)
        costs += tl.where(found.bad_queries, float("nan"), found.cost)
    total_cost = tl.sum(costs)
    all_failed = total_cost != total_cost
    report(errors, "q_indptr", all_failed)
    limit = NO_LIMIT
    if (slots > 0) & ~all_failed:
        limit = _choose_limit(problem, total_cost, heads, workers, slots)

    # Count what is listed before this block's requests: a cursor into the plan for each class, and the splits.
    classes = tl.arange(0, CHOICES)
    cursors = tl.zeros((CHOICES,), tl.int32)
    piece_count, merge_count, next_merge, next_slot = 0, 0, 0, 0
    for first in tl.range(0, requests + 1, BLOCK, num_stages=1):
        request = first + tl.arange(0, BLOCK)
        found = _describe(problem, request, all_failed)
        parts, kind = _divide(found, limit)
        earlier = request < own_first
        ahead = kind[None, :] < classes[:, None] + earlier[None, :].to(tl.int32)
        cursors += tl.sum(tl.where(ahead, (found.tiles * parts)[None, :], 0), 1)
        piece_count += tl.sum(found.tiles * parts)
        if limit != NO_LIMIT:
            split_tiles = tl.where(parts > 1, found.tiles, 0)
            merge_count += tl.sum(split_tiles)
            next_merge += tl.sum(tl.where(earlier, split_tiles, 0))
            next_slot += tl.sum(tl.where(earlier, split_tiles * parts, 0))

    for own in tl.range(own_first, tl.minimum(own_first + own_count, requests + 1), num_stages=1):
        mine = _describe(problem, own, all_failed)
        own_parts, own_kind = _divide(mine, limit)
        first_piece = tl.sum(tl.where(classes == own_kind, cursors, 0))
        _write_pieces(problem, mine, own_parts, plan, first_piece, merges, next_merge, next_slot)
        cursors += tl.where(classes == own_kind, mine.tiles * own_parts, 0)
        next_merge += tl.where(own_parts > 1, mine.tiles, 0)
        next_slot += tl.where(own_parts > 1, mine.tiles * own_parts, 0)

    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(at(plan, (0, PIECE_COUNT)), piece_count)
        tl.store(at(plan, (0, TICKETS_TAKEN)), 0)
        for first in tl.range(merge_count, merges.shape[0], BLOCK, num_stages=1):
            index = first + tl.arange(0, BLOCK)
            write_record(merges, index, (0,), index < merges.shape[0])
