"""Which tokens and which states a block works on. Every index is checked here before it is used."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_attention.gqa.kernels.general.requests import read_span
from fi_core.kernels.parts import at, report

AT_ONCE, PADDING = tl.constexpr(256), tl.constexpr(-1)


class Piece(NamedTuple):
    """The tokens `first:end` of the sequence that has `origin:limit`."""

    sequence: Any
    origin: Any
    first: Any
    end: Any
    limit: Any
    exists: Any
    is_bad: Any


@triton.jit
def find_piece(cu_seqlens, index, step, tokens):
    """Sequences are cut into pieces of `step` tokens, and an empty one has one piece.

    Sequence `i` numbers its pieces from `cu_seqlens[i] // step + i`, which needs no sum over the others and leaves at
    most one number unused. After a bad `cu_seqlens`, every sequence is empty.
    """
    sequences, owner = cu_seqlens.shape[0] - 1, 0
    for start in tl.range(0, sequences, AT_ONCE, num_stages=1):
        each = start + tl.arange(0, AT_ONCE)
        origins, _, are_bad = read_span(cu_seqlens, each, each < sequences, tokens)
        are_bad |= (each == 0) & (origins != 0)
        has_begun = (each < sequences) & (origins // step + each <= index)
        owner = tl.maximum(owner, tl.max(tl.where(are_bad, sequences, tl.where(has_begun, each, 0))))
    is_bad = owner == sequences
    origin, length, _ = read_span(cu_seqlens, owner, owner < sequences, tokens)
    sequence = tl.where(is_bad, index, owner)
    skipped = (index - sequence - origin // step) * step
    exists = (sequence < sequences) & ((skipped == 0) | (skipped < length))
    first = origin + skipped
    return Piece(sequence, origin, first, first + tl.minimum(step, length - skipped), origin + length, exists, is_bad)


@triton.jit
def find_slot(indices, index, states, errors, ARGUMENT: tl.constexpr):
    """The row of `states` that `indices[index]` names, or `PADDING`; and whether it named a row that is not there."""
    if indices is None:
        return index, index < 0
    else:
        slot = tl.load(at(indices, (index,)))
        is_bad = (slot < PADDING) | (slot >= states.shape[0])
        report(errors, ARGUMENT, is_bad)
        return tl.where(is_bad, PADDING, slot).to(tl.int32), is_bad


@triton.jit
def _state_at(states, slot, head, rows, columns):
    inside = (rows[:, None] < states.shape[2]) & (columns[None, :] < states.shape[3])
    return at(states, (slot, head, rows[:, None], columns[None, :])), inside


@triton.jit
def load_state(states, slot, head, rows, columns):
    """Some value rows of a state, in fp32. Padding reads as zero."""
    state = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if slot != PADDING:
        pointers, inside = _state_at(states, slot, head, rows, columns)
        state = tl.load(pointers, inside, 0.0).to(tl.float32)
    return state


@triton.jit
def store_state(states, slot, head, rows, columns, state):
    if slot != PADDING:
        pointers, inside = _state_at(states, slot, head, rows, columns)
        tl.store(pointers, state.to(states.ptr.dtype.element_ty), inside)


@triton.jit
def first_state(initial_state, slots, sequence, head, rows, columns, errors):
    """A sequence's state before its first token: NaN after a bad index."""
    if initial_state is None:
        return tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    else:
        slot, is_bad = find_slot(slots, sequence, initial_state, errors, "slots")
        return load_state(initial_state, slot, head, rows, columns) + tl.where(is_bad, float("nan"), 0.0)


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
