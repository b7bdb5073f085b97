"""Splits long sequences exactly. A segment turns a state `S` into `S @ transition + written`, whatever `S` is.

A segment's row of `summaries` holds `written`, and below it `transition`. Then its first state replaces `written`.
"""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels.general.tiles import load_state, read_segment
from fi_attention.gqa.kernels.general.requests import read_span
from fi_core.kernels.parts import ARCH, at, wait_for_inputs


@triton.jit
def link_segments(
    cu_seqlens, segments, initial_state, summaries, tokens, step, ROWS: tl.constexpr, STAGES: tl.constexpr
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
        first = origin // step + sequence
        state = load_state(initial_state, read_segment(segments, first).read_slot, head, rows, features)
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
