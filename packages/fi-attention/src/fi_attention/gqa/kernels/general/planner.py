"""Cuts a batch into pieces, from the lengths on the device, for either attention kernel.

A request's queries make tiles. If a few long tiles would leave workers idle, all tiles of the long requests are split
evenly by keys. In each queue, requests are listed longest first, so that short ones fill the end, and each request's
pieces stay together, so that they share its keys in L2. Every block derives the same totals, then writes its own
requests' pieces.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_attention.gqa.kernels.general.records import UNSPLIT, write_record
from fi_attention.gqa.kernels.general.requests import find_keys, read_span
from fi_attention.gqa.kernels.general.sight import find_bits, find_positions, horizon_of, sight_of
from fi_attention.gqa.kernels.work import Header, Keys, Merge, Piece, Rule
from fi_core.kernels.parts import at, report, wait_for_inputs

WIDE = tl.constexpr(128)  # requests at a time, one for each thread
CHOICES, TEAM = tl.constexpr(16), tl.constexpr(8)  # of a piece's length, and the threads that weigh each
SMALL_PART = tl.constexpr(0.2)  # of a worker's share: shorter tiles balance well enough as they are
# Costs, in the time of one key tile.
PIECE_COST, MERGE_COST = tl.constexpr(0.5), tl.constexpr(2.0)


class Problem(NamedTuple):
    keys: Any
    q_indptr: Any
    requests: Any
    tokens: Any
    rule: Any
    tile_tokens: Any
    tile_keys: Any
    alignment: Any  # of a piece's first key


class Request(NamedTuple):
    q_first: Any
    q_len: Any
    origin: Any
    kv_len: Any
    diagonal: Any  # the key at which its first query sits
    kv_offset: Any
    mask_start: Any
    real: Any
    failed: Any
    bad_queries: Any
    tiles: Any
    longest: Any  # the key tiles that its busiest query tile visits
    cost: Any


@triton.jit
def _key_tiles(problem, queries, diagonal, kv_len):
    """About how many key tiles the busiest tile of a request's first `queries` visits."""
    rule, kv_len = problem.rule, kv_len.to(tl.float32)
    ahead = tl.where(rule.block > 0, rule.block - 1.0, float("inf"))
    behind = tl.where(rule.window >= 0, rule.window + 0.0, float("inf"))
    keys = tl.minimum(diagonal + queries + ahead, kv_len) - tl.maximum(diagonal - behind, 0.0)
    return tl.maximum(tl.ceil(tl.minimum(keys, behind + problem.tile_tokens + ahead) * (1 / problem.tile_keys)), 1.0)


@triton.jit
def describe(problem, request, all_failed):
    """One more request, with no keys, owns the padding rows; after a bad `q_indptr` it owns all rows and fails."""
    trusted = tl.where(all_failed, -1, problem.requests)
    real, is_padding = request < trusted, request == problem.requests
    if problem.q_indptr is None:
        q_len = tl.where(real, problem.tokens // problem.requests, 0)
        q_first, bad_queries = request * q_len, tl.zeros_like(real)
    else:
        q_first, q_len, bad_queries = read_span(problem.q_indptr, request, real, problem.tokens)
        used = tl.load(at(problem.q_indptr, (request,)), request == trusted, 0).to(tl.int32)
        q_first, q_len = tl.where(is_padding, used, q_first), tl.where(is_padding, problem.tokens - used, q_len)
        bad_queries |= (request == 0) & (q_first != 0)
    origin, kv_len, failed = find_keys(problem.keys, request, real)
    diagonal, kv_offset, bad_offsets = find_positions(problem.rule, request, real, q_len, kv_len, problem.keys.errors)
    mask_start, bad_mask = find_bits(
        problem.rule, request, real & ~bad_queries, q_first, q_len, kv_len, problem.keys.errors
    )
    failed |= bad_offsets | bad_mask | (request > trusted)
    kv_len, tiles = tl.where(failed, 0, kv_len), tl.cdiv(q_len, problem.tile_tokens)
    longest = _key_tiles(problem, q_len, diagonal, kv_len)
    cost = tiles * (longest + _key_tiles(problem, tl.minimum(problem.tile_tokens, q_len), diagonal, kv_len)) / 2
    return Request(
        q_first, q_len, origin, kv_len, diagonal, kv_offset, mask_start, real, failed, bad_queries, tiles, longest, cost
    )


@triton.jit
def _parts(longest, inverse_limit):
    """Integer division would take most of the planner's time."""
    return tl.floor((longest - 0.5) * inverse_limit) + 1


@triton.jit
def _count(problem):
    """Of the requests that may have rows. Only `q_indptr` can leave padding."""
    return problem.requests + (problem.q_indptr is not None)


@triton.jit
def _choose_split(problem, found, total_cost, heads, workers, slots, PARTIAL_COST: tl.constexpr):
    """One over the piece length that ends soonest, among a few around one worker's share. 0 splits nothing.

    `found` describes the first requests. Triton lays the last two axes over the threads, so a choice stays in a warp.
    """
    choice = tl.arange(0, CHOICES)
    limit = tl.maximum(tl.ceil(total_cost * heads / workers * tl.exp2((5 - choice) * 0.2)), 1.0)
    inverse_limit = tl.where(choice == 0, 0.0, 1 / limit)
    pieces = tl.zeros((CHOICES, TEAM), tl.float32)
    partials, largest = pieces, pieces
    for first in tl.range(0, _count(problem), WIDE, num_stages=1):
        if first > 0:
            found = describe(problem, first + tl.arange(0, WIDE), False)
        # If the reshape added the axis of choices too, every thread would keep its own request, for all choices.
        tiles = tl.reshape(found.tiles.to(tl.float32), (WIDE // TEAM, TEAM))[:, None, :]
        longest = tl.reshape(tl.where(found.tiles > 0, found.longest, 1), (WIDE // TEAM, TEAM))[:, None, :]
        parts = _parts(longest, inverse_limit[None, :, None])
        pieces += tl.sum(tiles * parts, 0)
        partials += tl.sum(tl.where(parts > 1, tiles * parts, 0), 0)
        overhead = tl.where(parts > 1, PIECE_COST + PARTIAL_COST, PIECE_COST)
        largest = tl.maximum(largest, tl.max(longest / parts + overhead, 0))
    pieces, partials, largest = tl.sum(pieces, 1), tl.sum(partials, 1), tl.max(largest, 1)
    mean = (total_cost + PIECE_COST * pieces + PARTIAL_COST * partials) / pieces
    waves = pieces * heads / workers
    # Equal pieces waste the rest of their last wave; unequal ones fill it.
    idle = (tl.ceil(waves) - waves) * (mean / largest) * (mean / largest)
    finish = tl.maximum((waves + idle) * mean, largest) + MERGE_COST * (partials > 0)
    finish = tl.where(partials <= slots, finish, float("inf"))
    # Positive floats sort as their bits do, so one reduction finds the soonest finish and its longest pieces.
    ranks = (finish.to(tl.int32, bitcast=True).to(tl.int64) << 32) | inverse_limit.to(tl.int32, bitcast=True)
    return tl.min(ranks).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _sum_each(a, b, c, d, e, f):
    """One reduction, since each costs three barriers."""
    four, two = tl.join(tl.join(a, b), tl.join(c, d)), tl.join(e, f)
    four, two = tl.split(tl.sum(tl.join(four, tl.join(two, two)), 0))
    pairs = tl.split(four) + tl.split(two)
    return tl.split(pairs[0]) + tl.split(pairs[1]) + tl.split(pairs[2])


@triton.jit
def _divide(number, divisor):
    """Unsigned division is cheaper."""
    return (tl.cast(number, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)


@triton.jit
def cut_piece(problem, found, tile, part, parts, first_slot):
    """One of the `parts` of a request's tile, and its sight."""
    query = tile * problem.tile_tokens
    q_first, q_count = found.q_first + query, tl.minimum(found.q_len - query, problem.tile_tokens)
    sight = sight_of(problem.rule, found, query)
    start = tl.maximum(sight.floor, 0) // problem.alignment * problem.alignment
    end = tl.minimum(horizon_of(sight, problem.rule.block, q_count - 1), found.kv_len)
    step = _divide(tl.cdiv(tl.maximum(end - start, 0), problem.tile_keys) + parts - 1, parts) * problem.tile_keys
    key_first, key_end = start + part * step, tl.minimum(start + (part + 1) * step, end)
    key_first, key_end = tl.where(key_first < key_end, key_first, 0), tl.where(key_first < key_end, key_end, 0)
    slot = tl.where(parts > 1, first_slot + tile * parts + part, UNSPLIT)
    has_sinks = tl.where(part == 0, found.real.to(tl.int32), 0)
    return Piece(q_first, q_count, found.origin, key_first, key_end, slot, found.failed, has_sinks), sight


@triton.jit
def _write_pieces(problem, found, parts, plan, first_piece, first_merge, first_slot):
    for first in tl.range(0, found.tiles * parts, WIDE, num_stages=1):
        index = first + tl.arange(0, WIDE)
        part = _divide(index, found.tiles)
        tile = (part + 1) * found.tiles - 1 - index
        piece, sight = cut_piece(problem, found, tile, part, parts, first_slot)
        write_record(plan, 1 + first_piece + index, piece, index < found.tiles * parts)
        write_record(plan, 1 + first_piece + index, sight, index < found.tiles * parts, len(piece))
        merge = Merge(piece.q_first, piece.q_count, piece.slot, parts)
        write_record(plan, plan.shape[0] - 1 - first_merge - tile, merge, index < tl.where(parts > 1, found.tiles, 0))


@triton.jit
def _write_header(plan, pieces, streaming, merges, heads, workers):
    # A little over half of the workers can keep memory busy.
    sharing = tl.minimum(tl.maximum(workers - streaming * heads, workers * 7 // 16), (pieces - streaming) * heads)
    write_record(plan, 0, Header(pieces, merges, pieces - streaming, sharing, sharing, workers - sharing), None)


@triton.jit
def plan_pieces(
    cache, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, q_offsets, kv_offsets, mask_bits, mask_indptr, plan,
    errors, block, window, requests, tokens, heads, workers, slots,
    TILE_TOKENS: tl.constexpr, TILE_KEYS: tl.constexpr, ALIGNMENT: tl.constexpr, TWO_QUEUES: tl.constexpr,
    PARTIAL_COST: tl.constexpr,
):  # fmt: skip
    keys = Keys(cache, kv_indptr, page_ids, last_page_len, kv_lens, errors)
    rule = Rule(block, window, q_offsets, kv_offsets, mask_bits, mask_indptr)
    problem = Problem(keys, q_indptr, requests, tokens, rule, TILE_TOKENS, TILE_KEYS, ALIGNMENT)
    own_count = 1
    if requests >= tl.num_programs(0):  # the first loads would wait for the division
        own_count = tl.cdiv(requests + 1, tl.num_programs(0))
    own_first = tl.program_id(0) * own_count
    wait_for_inputs()

    # In the usual batch these two are all that there is to describe, so they are read once, and together.
    leading, mine = describe(problem, tl.arange(0, WIDE), False), describe(problem, own_first, False)
    costs, lengths, found = tl.zeros((WIDE,), tl.float32), tl.zeros((WIDE,), tl.int32), leading
    for first in tl.range(0, _count(problem), WIDE, num_stages=1):
        if first > 0:
            found = describe(problem, first + tl.arange(0, WIDE), False)
        costs += tl.where(found.bad_queries, float("nan"), found.cost)
        lengths = tl.maximum(lengths, found.longest.to(tl.int32))
    total_cost = tl.sum(costs)
    all_failed = total_cost != total_cost
    report(errors, "q_indptr", all_failed)
    inverse_limit = 0.0
    if slots > 1:
        if tl.max(lengths) > SMALL_PART * total_cost * heads / workers:
            inverse_limit = _choose_split(problem, leading, total_cost, heads, workers, slots, PARTIAL_COST)

    # Count what is listed before this block's requests. A block with several keeps them together, so that batches
    # too large for a block each stay in their own order.
    is_sorted = ((own_count == 1) & ~all_failed).to(tl.int32)
    before, found = tl.zeros((WIDE,), tl.int32), leading
    pieces, streaming, merges, merges_before, slots_before = before, before, before, before, before
    for first in tl.range(0, _count(problem), WIDE, num_stages=1):
        request = first + tl.arange(0, WIDE)
        if (first > 0) | all_failed:
            found = describe(problem, request, all_failed)
        parts = _parts(found.longest, inverse_limit).to(tl.int32)
        is_streaming = (found.tiles == 1).to(tl.int32) * is_sorted * TWO_QUEUES
        lead = (mine.tiles == 1).to(tl.int32) * is_sorted * TWO_QUEUES - is_streaming
        lead = tl.where(lead == 0, (found.longest - mine.longest) * is_sorted, lead)
        streaming += is_streaming * parts
        before += tl.where((lead > 0) | ((lead == 0) & (request < own_first)), found.tiles * parts, 0)
        split_tiles = tl.where(parts > 1, found.tiles, 0)
        pieces, merges = pieces + found.tiles * parts, merges + split_tiles
        merges_before += tl.where(request < own_first, split_tiles, 0)
        slots_before += tl.where(request < own_first, split_tiles * parts, 0)

    sums = _sum_each(before, merges_before, slots_before, pieces, streaming, merges)
    next_piece, next_merge, next_slot, piece_count, streaming_count, merge_count = sums
    for own in tl.range(own_first, tl.minimum(own_first + own_count, requests + 1), num_stages=1):
        if (own > own_first) | all_failed:
            mine = describe(problem, own, all_failed)
        own_parts = _parts(mine.longest, inverse_limit).to(tl.int32)
        _write_pieces(problem, mine, own_parts, plan, next_piece, next_merge, next_slot)
        next_piece += mine.tiles * own_parts
        next_merge += tl.where(own_parts > 1, mine.tiles, 0)
        next_slot += tl.where(own_parts > 1, mine.tiles * own_parts, 0)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        _write_header(plan, piece_count, streaming_count, merge_count, heads, workers)
