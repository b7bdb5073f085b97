"""The general attention kernel: any GPU, head size, page size and group, behind two ways of finding its work."""

import triton
import triton.language as tl

from fi_attention.gqa.kernels.records import (
    PIECE_COUNT,
    UNSPLIT,
    finite_or_zero,
    read_record,
    store_rows,
    write_record,
)
from fi_attention.gqa.kernels.requests import Keys, find_keys, has_bad_page, horizon_of, locate
from fi_attention.gqa.kernels.work import Merge, Piece
from fi_core.kernels.parts import at, wait_for_inputs

REQUESTS_AT_ONCE = tl.constexpr(128)


@triton.constexpr_function
def _padded(size):
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _attend(
    piece, head, q, keys, v, out, lse, partials, scale, out_scale,
    GROUP: tl.constexpr, FANOUT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    QK_SIZE: tl.constexpr = q.shape[2]
    V_SIZE: tl.constexpr = out.shape[2]
    rows = tl.arange(0, ROWS)
    qk_columns, v_columns = tl.arange(0, _padded(QK_SIZE))[None, :], tl.arange(0, _padded(V_SIZE))[None, :]
    present = rows < piece.q_count * GROUP
    where = (piece.q_first + rows[:, None] // GROUP, head * GROUP + rows[:, None] % GROUP, qk_columns)
    queries = tl.load(at(q, where), present[:, None] & (qk_columns < QK_SIZE), 0.0)

    failed = piece.failed != 0
    if keys.page_ids is not None:
        failed |= has_bad_page(keys, piece, 128)
    key_end = tl.where(failed, 0, piece.key_end)
    visible_end = tl.minimum(piece.horizon + rows // GROUP, key_end)

    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    values = tl.zeros((ROWS, _padded(V_SIZE)), tl.float32)
    for first in range(piece.key_first, key_end, KEYS):
        key = first + tl.arange(0, KEYS)
        # Slots past the end are never loaded: they may hold NaN, which a weight of zero would not remove.
        used = key < key_end
        place = locate(keys, piece.origin, key, used) + (head // FANOUT,)
        k_tile = tl.load(at(keys.k, place + (qk_columns,)), used[:, None] & (qk_columns < QK_SIZE), 0.0)
        v_tile = tl.load(at(v, place + (v_columns,)), used[:, None] & (v_columns < V_SIZE), 0.0)
        scores = tl.where(key[None, :] < visible_end[:, None], tl.dot(queries, k_tile.T) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = finite_or_zero(new_peak)
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
        values = tl.dot(weights.to(v_tile.dtype), v_tile, values * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    total = tl.where(failed, float("nan"), total)
    values *= (out_scale / tl.where(total == 0, 1.0, total))[:, None]
    log_sums = peak + tl.log2(total)
    if piece.slot == UNSPLIT:
        store_rows(values, log_sums, rows, piece.q_first, piece.q_count, head, out, lse, GROUP)
    else:
        partial = at(partials, (piece.slot, head, rows))
        tl.store(partial[:, None] + v_columns, values, present[:, None] & (v_columns < V_SIZE))
        tl.store(partial + V_SIZE, log_sums, present)


@triton.jit
def attend_planned(
    q, k, v, page_ids, out, lse, plan, partials, errors, scale, out_scale, section,
    GROUP: tl.constexpr, FANOUT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A block for each piece of `plan` and each head. The `section` heads that run together are neighbours."""
    index, head = tl.program_id(0) // section, tl.program_id(1) * section + tl.program_id(0) % section
    wait_for_inputs()
    if index < tl.load(at(plan, (0, PIECE_COUNT))):
        piece = Piece(*read_record(plan, index + 1, 8))
        keys = Keys(k, None, page_ids, None, None, errors)
        _attend(piece, head, q, keys, v, out, lse, partials, scale, out_scale, GROUP, FANOUT, ROWS, KEYS)


@triton.jit
def _tile_counts(keys, first, requests, KEYS: tl.constexpr):
    request = first + tl.arange(0, REQUESTS_AT_ONCE)
    _, length, _ = find_keys(keys, request, request < requests)
    return tl.where(request < requests, tl.maximum(tl.cdiv(length, KEYS), 1), 0)


@triton.jit
def attend_shares(
    q, k, v, kv_indptr, page_ids, last_page_len, kv_lens, out, lse, merges, partials, errors,
    scale, out_scale, causal, requests, q_len,
    GROUP: tl.constexpr, FANOUT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Decoding, where a request's queries fit one tile and the time goes to reading keys.

    All key tiles of the batch lie on one line, and each block takes an equal share of it for one head. It finds that
    share from the lengths itself, which spares a planner's launch. Only its first and last piece can be split.
    """
    head, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    keys = Keys(k, kv_indptr, page_ids, last_page_len, kv_lens, errors)
    wait_for_inputs()

    line = 0
    for first in tl.range(0, requests, REQUESTS_AT_ONCE, num_stages=1):
        line += tl.sum(_tile_counts(keys, first, requests, KEYS))
    size = tl.cdiv(line, shares)
    begin = share * size
    end = tl.minimum(begin + size, line)

    request, position, first = 0, 0, 0
    while (request == first) & (first < requests):
        tiles = _tile_counts(keys, first, requests, KEYS)
        passed = (tiles > 0) & (position + tl.cumsum(tiles) <= begin)
        request += tl.sum(passed.to(tl.int32))
        position += tl.sum(tl.where(passed, tiles, 0))
        first += REQUESTS_AT_ONCE

    # There is a merge record for each request or for each share, whichever are fewer.
    by_share = merges.shape[0] < requests
    write_record(merges, share, (0,), by_share & (head == 0))
    while (position < end) & (begin < end):
        origin, length, failed = find_keys(keys, request, request < requests)
        stop = position + tl.maximum(tl.cdiv(length, KEYS), 1)
        opens = position >= begin
        slot = tl.where(opens, tl.where(stop > end, shares + share, UNSPLIT), share)
        merge = Merge((stop - 1) // size - share + 1, slot, share + 1, request * q_len, q_len)
        write_record(merges, tl.where(by_share, share, request), merge, opens & (head == 0))

        key_first, key_end = (
            tl.maximum(begin - position, 0) * KEYS,
            tl.minimum((tl.minimum(end, stop) - position) * KEYS, length),
        )
        horizon = horizon_of(0, q_len, length, causal)
        piece = Piece(request * q_len, q_len, origin, key_first, key_end, horizon, slot, failed)
        _attend(piece, head, q, keys, v, out, lse, partials, scale, out_scale, GROUP, FANOUT, ROWS, KEYS)
        request, position = request + 1, stop
