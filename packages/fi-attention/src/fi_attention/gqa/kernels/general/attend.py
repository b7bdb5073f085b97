"""The general attention kernel: any GPU, head size, page size and group, and latent caches."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_attention.gqa.kernels.general.records import UNSPLIT, finite_or_zero, padded, read_record, store_rows
from fi_attention.gqa.kernels.general.requests import has_bad_page, locate, locate_slots
from fi_attention.gqa.kernels.general.sight import allowed_by_bits, horizon_of
from fi_attention.gqa.kernels.work import TANH_REACH, TANH_SERIES, Header, Keys, Piece, Scoring, Sight
from fi_core.kernels.formats import widen
from fi_core.kernels.parts import at, wait_for_inputs

LOG2_E, REACH, SERIES = map(tl.constexpr, (math.log2(math.e), TANH_REACH, TANH_SERIES))


class Tensors(NamedTuple):
    """What the call lacks is None. With no `v`, k is a latent cache, which has no heads and is the values too."""

    q: Any
    q_rope: Any
    keys: Any
    k_rope: Any
    v: Any
    mask_bits: Any
    out: Any
    lse: Any
    partials: Any  # None where no planner has run


@triton.jit
def _tanh(x):
    square = x * x
    series = x + x * square * (square * (square * SERIES[2] + SERIES[1]) + SERIES[0])
    return tl.where(square < REACH, series, 1 - 2 / (tl.exp2(x * 2 * LOG2_E) + 1))


@triton.jit
def attend(
    q, k, v, q_rope, k_rope, page_ids, mask_bits, sinks, device_scale, device_out_scale, out, lse, plan, partials,
    errors, scale, out_scale, soft_cap, block, rope_scale, section,
    GROUP: tl.constexpr, FANOUT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """A block for each piece of `plan` and each head. The `section` heads that run together are neighbours."""
    index, head = tl.program_id(0) // section, tl.program_id(1) * section + tl.program_id(0) % section
    wait_for_inputs()
    piece, sight = Piece(*read_record(plan, index + 1, 8)), Sight(*read_record(plan, index + 1, 7, 8))
    if index >= Header(*read_record(plan, 0, 6)).pieces:
        return
    keys = Keys(k, None, page_ids, None, None, errors)
    attend_piece(
        Tensors(q, q_rope, keys, k_rope, v, mask_bits, out, lse, partials),
        Scoring(scale, out_scale, soft_cap, sinks, device_scale, device_out_scale),
        rope_scale, block, piece, sight, head, GROUP, FANOUT, ROWS, KEYS, SLOTS,
    )  # fmt: skip


@triton.jit
def _add_keys(
    sums, first, tensors, scale, soft_cap, rope_scale, queries, rope_queries, source, view,
    KEYS: tl.constexpr, SLOTS: tl.constexpr, IS_FIRST: tl.constexpr,
):  # fmt: skip
    """The running `sums` of the softmax, after the tile of keys from `first`."""
    peak, total, values = sums
    origin, key_end, kv_head = source
    sight, floor, horizon, query, present = view
    keys, v = tensors.keys, tensors.v
    QK_SIZE: tl.constexpr = tensors.q.shape[2]
    V_SIZE: tl.constexpr = tensors.out.shape[2]
    DTYPE: tl.constexpr = queries.dtype
    qk_columns, v_columns = tl.arange(0, padded(QK_SIZE))[None, :], tl.arange(0, padded(V_SIZE))[None, :]
    key = first + tl.arange(0, KEYS)
    # Slots past the end are never loaded: they may hold NaN, which a weight of zero would not remove.
    used = key < key_end
    if SLOTS:
        place, used = locate_slots(keys, origin, key, used)
    else:
        place = locate(keys, origin, key, used)
    if v is not None:
        place += (kv_head,)
    k_tile = tl.load(at(keys.k, place + (qk_columns,)), used[:, None] & (qk_columns < QK_SIZE), 0.0)
    if v is None:
        k_tile = widen(k_tile, DTYPE)
        v_tile = k_tile
    else:
        v_tile = tl.load(at(v, place + (v_columns,)), used[:, None] & (v_columns < V_SIZE), 0.0)
    scores = None
    if rope_queries is not None:
        rope_tile = tl.load(
            at(tensors.k_rope, place + (tl.arange(0, rope_queries.shape[1])[None, :],)), used[:, None], 0.0
        )
        scores = tl.dot(rope_queries, widen(rope_tile, DTYPE).T)
        if rope_scale is not None:
            scores *= rope_scale
    scores = tl.dot(queries, widen(k_tile, DTYPE).T, scores) * scale
    if soft_cap is not None:
        scores = soft_cap * _tanh(scores * (1 / soft_cap))
    visible = (key[None, :] >= floor[:, None]) & (key[None, :] < horizon[:, None])
    if SLOTS:
        visible &= used[None, :]
    if tensors.mask_bits is not None:
        visible &= allowed_by_bits(tensors.mask_bits, sight, query, present, first, key_end, KEYS)
    scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shift = finite_or_zero(new_peak)
    weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
    values = tl.dot(weights.to(DTYPE), widen(v_tile, DTYPE), None if IS_FIRST else values * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), values


@triton.jit
def attend_piece(
    tensors, scoring, rope_scale, block, piece, sight, head,
    GROUP: tl.constexpr, FANOUT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    q, q_rope, keys, _, _, _, out, lse, partials = tensors
    scale, out_scale, soft_cap, sinks, device_scale, device_out_scale = scoring
    QK_SIZE: tl.constexpr = tensors.q.shape[2]  # an assignment makes a tuple's constants plain values
    V_SIZE: tl.constexpr = tensors.out.shape[2]
    DTYPE: tl.constexpr = tl.bfloat16 if q.ptr.dtype.element_ty == tl.bfloat16 else tl.float16
    if device_scale is not None:
        scale *= tl.load(device_scale.ptr)
    if device_out_scale is not None:
        out_scale *= tl.load(device_out_scale.ptr)
    rows = tl.arange(0, ROWS)
    horizon = horizon_of(sight, block, rows // GROUP)  # its branch would part the loads
    qk_columns, v_columns = tl.arange(0, padded(QK_SIZE))[None, :], tl.arange(0, padded(V_SIZE))[None, :]
    present = rows < piece.q_count * GROUP
    where = (piece.q_first + rows[:, None] // GROUP, head * GROUP + rows[:, None] % GROUP)
    queries = widen(tl.load(at(q, where + (qk_columns,)), present[:, None] & (qk_columns < QK_SIZE), 0.0), DTYPE)
    rope_queries = None
    if q_rope is not None:
        rope_columns = tl.arange(0, tensors.q_rope.shape[2])[None, :]
        rope_queries = widen(tl.load(at(q_rope, where + (rope_columns,)), present[:, None], 0.0), DTYPE)

    failed = piece.failed != 0
    if keys.page_ids is not None:
        failed |= has_bad_page(keys, piece, SLOTS, 128)
    key_end = tl.where(failed, 0, piece.key_end)
    floor, horizon = sight.floor + rows // GROUP, tl.minimum(horizon, key_end)

    source, view = (piece.origin, key_end, head // FANOUT), (sight, floor, horizon, rows // GROUP, present)
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums, start = (peak, total, tl.zeros((ROWS, padded(V_SIZE)), tl.float32)), piece.key_first
    if partials is None:
        # Most pieces of short prompts have one tile. Outside the loop, its loads go out together with the queries'.
        sums = _add_keys(
            sums, start, tensors, scale, soft_cap, rope_scale, queries, rope_queries, source, view, KEYS, SLOTS, True
        )
        start += KEYS
    for first in range(start, key_end, KEYS):
        sums = _add_keys(
            sums, first, tensors, scale, soft_cap, rope_scale, queries, rope_queries, source, view, KEYS, SLOTS, False
        )
    peak, total, values = sums

    if sinks is not None:
        sink = tl.load(at(sinks, (head * GROUP + rows % GROUP,))) * LOG2_E
        sink += tl.where(piece.has_sinks != 0, 0.0, -float("inf"))
        shift = finite_or_zero(tl.maximum(peak, sink))
        decay = tl.exp2(peak - shift)
        peak, total, values = tl.maximum(peak, sink), total * decay + tl.exp2(sink - shift), values * decay[:, None]
    total = tl.where(failed, float("nan"), total)
    values *= (out_scale / tl.where(total == 0, 1.0, total))[:, None]
    log_sums = peak + tl.log2(total)
    if partials is None or piece.slot == UNSPLIT:
        store_rows(values, log_sums, rows, piece.q_first, piece.q_count, head, out, lse, GROUP)
    else:
        partial = at(partials, (piece.slot, head, rows))
        tl.store(partial[:, None] + v_columns, values, present[:, None] & (v_columns < V_SIZE))
        tl.store(partial + V_SIZE, log_sums, present)
