import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs

EMPTY = tl.constexpr(-float("inf"))


@triton.jit
def _load(v, s, place, columns, present):
    """A state as its peak score and its values. An empty one's values may be anything in memory."""
    peak = tl.load(at(s, place), present, EMPTY)
    values = tl.load(at(v, place + (columns,)), present & (columns < v.shape[len(place)]), 0.0)
    return peak, tl.where(peak == EMPTY, 0.0, values.to(tl.float32))


@triton.jit
def _weight(score, peak):
    return tl.exp2(score - tl.where(peak == EMPTY, 0.0, peak))


@triton.jit
def _add(peak, total, values, other_peak, other_values):
    new_peak = tl.maximum(peak, other_peak)
    decay, weight = _weight(peak, new_peak), _weight(other_peak, new_peak)
    return new_peak, total * decay + weight, values * decay + other_values * weight


@triton.jit
def _sum_of_stack(v, s, token, head, columns, present, PARTS: tl.constexpr, TOGETHER: tl.constexpr):
    """Each of `PARTS` lines sums every `PARTS`-th state, and then the lines are summed."""
    peak = tl.full((PARTS, token.shape[1], 1), EMPTY, tl.float32)
    total = tl.zeros_like(peak)
    values = tl.zeros((PARTS, token.shape[1], columns.shape[2]), tl.float32)
    for first in tl.range(0, v.shape[1], TOGETHER * PARTS, num_stages=1):
        for turn in tl.static_range(TOGETHER):
            state = first + turn * PARTS + tl.arange(0, PARTS)[:, None, None]
            next_peak, next_values = _load(v, s, (token, state, head), columns, present & (state < v.shape[1]))
            peak, total, values = _add(peak, total, values, next_peak, next_values)
    if PARTS > 1:
        highest = tl.max(peak, 0, keep_dims=True)
        weight = _weight(peak, highest)
        total, values = tl.sum(total * weight, 0, keep_dims=True), tl.sum(values * weight, 0, keep_dims=True)
        peak = highest
    return peak, total, values


@triton.jit
def merge(
    v,
    s,
    v_other,
    s_other,
    mask,
    v_out,
    s_out,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PASSES: tl.constexpr,
    TOGETHER: tl.constexpr,  # states that a thread loads at once
):
    """Each program merges `ROWS` (token, head) pairs: of two states, or of a stack if there is no other state."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    token, head = rows // v_out.shape[1], rows % v_out.shape[1]
    present = token < v_out.shape[0]
    wait_for_inputs()
    if mask is not None:
        present &= tl.load(at(mask, (token,)), present, 0) != 0
    for index in tl.range(PASSES, num_stages=1):
        columns = index * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
        if v_other is None:
            peak, total, values = _sum_of_stack(v, s, token, head, columns, present, PARTS, TOGETHER)
        else:
            peak, values = _load(v, s, (token, head), columns, present)
            other_peak, other_values = _load(v_other, s_other, (token, head), columns, present)
            peak, total, values = _add(peak, 1.0, values, other_peak, other_values)
        values *= 1.0 / tl.where(total == 0, 1.0, total)
        tl.store(at(v_out, (token, head, columns)), values, present & (columns < v_out.shape[2]))
        if index == PASSES - 1:
            tl.debug_barrier()  # in place, every warp must have read the old LSE
            tl.store(at(s_out, (token, head)), peak + tl.log2(total), present)
