"""Triton's access to tokens, states and `records`."""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels import records
from fi_attention.gqa.kernels.general.records import read_record
from fi_core.kernels.parts import at

PADDING, LOG_UNIT = tl.constexpr(records.PADDING), tl.constexpr(records.LOG_UNIT)


@triton.jit
def read_chunk(chunks, index):
    return records.Chunk(*read_record(chunks, index, chunks.shape[1]))


@triton.jit
def read_segment(segments, index):
    return records.Segment(*read_record(segments, index, segments.shape[1]))


@triton.jit
def _state_at(states, slot, head, rows, columns):
    inside = (rows[:, None] < states.shape[2]) & (columns[None, :] < states.shape[3])
    return at(states, (slot, head, rows[:, None], columns[None, :])), inside


@triton.jit
def load_state(states, slot, head, rows, columns):
    """Some value rows of a state, in fp32."""
    state = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if states is not None:
        if slot != PADDING:
            pointers, inside = _state_at(states, slot, head, rows, columns)
            state = tl.load(pointers, inside, 0.0).to(tl.float32)
    return state


@triton.jit
def store_state(states, slot, head, rows, columns, state):
    if states is not None:
        if slot != PADDING:
            pointers, inside = _state_at(states, slot, head, rows, columns)
            tl.store(pointers, state.to(states.ptr.dtype.element_ty), inside)


@triton.jit
def rows_at(x, first, end, head, HEADS: tl.constexpr, place, columns):
    """Pointers to `[first + place, columns]` for one of `HEADS`, which share those of `x`; and which of them exist."""
    inside = (place[:, None] < end - first) & (columns[None, :] < x.shape[2])
    tokens = (first + place[:, None]).to(tl.uint32)  # with no sign, an address takes fewer instructions
    return at(x, (tokens, head // (HEADS // x.shape[1]), columns[None, :])), inside


@triton.jit
def load_rows(x, first, end, head, HEADS: tl.constexpr, place, columns):
    pointers, inside = rows_at(x, first, end, head, HEADS, place, columns)
    return tl.load(pointers, inside, 0.0)
