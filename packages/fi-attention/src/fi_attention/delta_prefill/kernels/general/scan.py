"""Takes each segment from its first state to its last: to summarize it, or to write its outputs and checkpoints."""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels.general.advance import advance
from fi_attention.delta_prefill.kernels.general.tiles import load_state, read_chunk, read_segment, store_state
from fi_core.kernels.parts import wait_for_inputs


@triton.jit
def summarize_segments(k, v, matrices, factors, segments, summaries, ROWS: tl.constexpr, STAGES: tl.constexpr):
    """`written` is what becomes of a zero state, and `transition` what becomes of the identity if all values are 0."""
    KEYS: tl.constexpr = summaries.shape[3]
    rows, features = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, KEYS)
    head, index = tl.program_id(1), tl.program_id(2)
    wait_for_inputs()
    segment = read_segment(segments, index)
    if segment.has_next != 0:
        state = (rows[:, None] - (summaries.shape[2] - KEYS) == features[None, :]).to(tl.float32)
        end = segment.first + segment.count
        state = advance(state, None, k, v, matrices, factors, None, segment.first, end, head, rows, STAGES)
        store_state(summaries, index, head, rows, features, state)


@triton.jit
def scan_segments(
    q, k, v, matrices, factors, chunks, segments, summaries, initial_state, output, final_state, checkpoints, every,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Without `summaries`, each sequence is one segment."""
    HEADS: tl.constexpr = output.shape[1]
    PARTS: tl.constexpr = (output.shape[2] + ROWS - 1) // ROWS
    block = tl.program_id(0)
    index, head = block // (PARTS * HEADS), block // PARTS % HEADS
    rows, features = block % PARTS * ROWS + tl.arange(0, ROWS), tl.arange(0, KEYS)
    wait_for_inputs()
    segment = read_segment(segments, index)
    if summaries is None:
        state = load_state(initial_state, segment.read_slot, head, rows, features)
    elif segment.passed | segment.has_next != 0:
        state = load_state(summaries, index, head, rows, features)
    else:
        state = load_state(initial_state, segment.read_slot, head, rows, features)
    state += tl.where(segment.is_spoiled != 0, float("nan"), 0.0)

    if checkpoints is None:
        end = segment.first + segment.count
        state = advance(state, q, k, v, matrices, factors, output, segment.first, end, head, rows, STAGES)
    else:
        done = 0
        while done < segment.count:
            first, run = segment.first + done, tl.minimum(every - (segment.passed + done) % every, segment.count - done)
            state = advance(state, q, k, v, matrices, factors, output, first, first + run, head, rows, STAGES)
            done += run
            last = read_chunk(chunks, segment.first_chunk + (done - 1) // (matrices.shape[2] // 2))
            store_state(checkpoints, last.checkpoint, head, rows, features, state)
    store_state(final_state, segment.write_slot, head, rows, features, state)
