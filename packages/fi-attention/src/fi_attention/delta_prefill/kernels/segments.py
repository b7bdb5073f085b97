"""Splits long sequences exactly. A segment turns a state `S` into `S @ transition + written`, whatever `S` is.

A segment's row of `summaries` holds `written`, and below it `transition`. Then its first state replaces `written`.
"""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels.advance import advance
from fi_attention.delta_prefill.kernels.sequences import find_piece, first_state
from fi_attention.gqa.kernels.general.requests import read_span
from fi_core.kernels.parts import ARCH, at, wait_for_inputs


@triton.jit
def summarize_segments(k, v, cu_seqlens, matrices, factors, summaries, step, ROWS: tl.constexpr, STAGES: tl.constexpr):
    """`written` is what becomes of a zero state, and `transition` what becomes of the identity if all values are 0."""
    KEYS: tl.constexpr = summaries.shape[3]
    rows, features = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, KEYS)[None, :]
    head, index = tl.program_id(1), tl.program_id(2)
    wait_for_inputs()
    segment = find_piece(cu_seqlens, index, step, k.shape[0])
    if segment.exists & (segment.end < segment.limit):
        state = (rows[:, None] - (summaries.shape[2] - KEYS) == features).to(tl.float32)
        state = advance(state, None, k, v, matrices, factors, None, segment.first, segment.end, head, rows, STAGES)
        tl.store(at(summaries, (index, head, rows[:, None], features)), state, rows[:, None] < summaries.shape[2])


@triton.jit
def link_segments(
    cu_seqlens, initial_state, slots, summaries, errors, tokens, step, ROWS: tl.constexpr, STAGES: tl.constexpr
):
    """The first segment gets a copy of its state too: the last one may overwrite the original before it is read."""
    KEYS: tl.constexpr = summaries.shape[3]
    VALUES: tl.constexpr = summaries.shape[2] - KEYS
    PRECISION: tl.constexpr = "bf16x3" if ARCH else "ieee"
    rows, features = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, KEYS)
    head, sequence = tl.program_id(1), tl.program_id(2)
    wait_for_inputs()
    origin, length, is_bad = read_span(cu_seqlens, sequence, True, tokens)
    if (length > step) & (is_bad == 0):
        state = first_state(initial_state, slots, sequence, head, rows, features, errors)
        first = origin // step + sequence
        last = first + (length - 1) // step
        for index in tl.range(first, last, num_stages=STAGES):
            summary = at(summaries, (index, head)) + features[None, :]
            pointers = summary + rows[:, None] * KEYS
            written = tl.load(pointers)
            transition = tl.load(summary + (features[:, None] + VALUES) * KEYS)
            following = tl.dot(state, transition, written, input_precision=PRECISION)
            tl.store(pointers, state)
            state = following
        tl.store(at(summaries, (last, head, rows[:, None], features[None, :])), state)
