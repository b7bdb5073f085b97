"""Takes each segment from its first state to its last, and writes the outputs and checkpoints on the way."""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels.advance import advance
from fi_attention.delta_prefill.kernels.sequences import (
    PADDING,
    find_piece,
    find_slot,
    first_state,
    load_state,
    store_state,
)
from fi_core.kernels.parts import at, report, wait_for_inputs


@triton.jit
def _final_slot(final_state, slots, write_slots, segment, errors):
    if write_slots is None:
        return find_slot(slots, segment.sequence, final_state, errors, "slots")
    else:
        slot, is_bad = find_slot(write_slots, segment.sequence, final_state, errors, "write_slots")
        return tl.where(segment.origin < segment.limit, slot, PADDING), is_bad


@triton.jit
def _checkpoint_slot(checkpoints, starts, indices, sequence, number, errors):
    start = tl.load(at(starts, (sequence,)))
    slot = tl.full((), PADDING, tl.int32)
    is_bad = (start < 0) | (start >= (checkpoints if indices is None else indices).shape[0] - number)
    report(errors, "checkpoint_starts", is_bad)
    if is_bad == 0:
        slot, _ = find_slot(indices, start.to(tl.int32) + number, checkpoints, errors, "checkpoint_slots")
    return slot


@triton.jit
def scan_segments(
    q, k, v, cu_seqlens, matrices, factors, summaries, initial_state, slots, write_slots,
    checkpoint_starts, checkpoint_slots, output, final_state, checkpoints, errors, step, every,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Without `summaries`, `step` is so long that each sequence is one segment."""
    HEADS: tl.constexpr = output.shape[1]
    PARTS: tl.constexpr = (output.shape[2] + ROWS - 1) // ROWS
    block = tl.program_id(0)
    index, head = block // (PARTS * HEADS), block // PARTS % HEADS
    rows, features = block % PARTS * ROWS + tl.arange(0, ROWS), tl.arange(0, KEYS)
    wait_for_inputs()
    segment = find_piece(cu_seqlens, index, step, q.shape[0])
    if segment.exists:
        if summaries is None:
            state = first_state(initial_state, slots, segment.sequence, head, rows, features, errors)
        elif segment.limit - segment.origin > step:
            state = load_state(summaries, index, head, rows, features)
        else:
            state = first_state(initial_state, slots, segment.sequence, head, rows, features, errors)
        failed = segment.is_bad
        if final_state is not None:
            final_slot, is_bad = _final_slot(final_state, slots, write_slots, segment, errors)
            failed |= is_bad
        state += tl.where(failed, float("nan"), 0.0)

        if checkpoints is None:
            state = advance(state, q, k, v, matrices, factors, output, segment.first, segment.end, head, rows, STAGES)
        else:
            first = segment.first
            while first < segment.end:
                number = (first - segment.origin) // every
                due = every - (first - segment.origin) % every
                end = first + tl.minimum(due, segment.end - first)
                state = advance(state, q, k, v, matrices, factors, output, first, end, head, rows, STAGES)
                if end - first == due:
                    sequence = segment.sequence
                    slot = _checkpoint_slot(checkpoints, checkpoint_starts, checkpoint_slots, sequence, number, errors)
                    store_state(checkpoints, slot, head, rows, features, state)
                first = end
        if final_state is not None:
            final_slot = tl.where(segment.end == segment.limit, final_slot, PADDING)
            store_state(final_state, final_slot, head, rows, features, state)
