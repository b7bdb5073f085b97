"""The first kernel: cuts sequences into chunks and segments, checks every index, and accumulates the gates."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels import records
from fi_attention.delta_prefill.kernels.general.tiles import LOG_UNIT, PADDING, rows_at
from fi_attention.gqa.kernels.general.records import write_record
from fi_attention.gqa.kernels.general.requests import read_span
from fi_core.kernels.curves import softplus
from fi_core.kernels.parts import at, report, wait_for_inputs

AT_ONCE, LEAST_GATE = tl.constexpr(256), tl.constexpr(2.0**-126)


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
def _find_piece(cu_seqlens, index, step, tokens):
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
    count = tl.where(exists, tl.minimum(step, length - skipped), 0)
    return Piece(sequence, origin, first, first + count, origin + length, exists, is_bad)


@triton.jit
def _find_slot(indices, index, present, states, errors, ARGUMENT: tl.constexpr):
    """The row of `states` that `indices[index]` names, or `PADDING`; and whether it named a row that is not there."""
    if states is None:
        return tl.full((), PADDING, tl.int32), tl.full((), 0, tl.int1)
    else:
        slot = tl.where(present, index, PADDING)
        if indices is not None:
            slot = tl.load(at(indices, (index,)), present, PADDING)
        is_bad = (slot < PADDING) | (slot >= states)
        report(errors, ARGUMENT, is_bad)
        return tl.where(is_bad, PADDING, slot).to(tl.int32), is_bad


@triton.jit
def _describe_segment(piece, slots, write_slots, initial_rows, final_rows, errors, CHUNK: tl.constexpr):
    reads, cannot_read = _find_slot(slots, piece.sequence, piece.exists, initial_rows, errors, "slots")
    if write_slots is None:
        writes, cannot_write = _find_slot(slots, piece.sequence, piece.exists, final_rows, errors, "slots")
    else:
        writes, cannot_write = _find_slot(write_slots, piece.sequence, piece.exists, final_rows, errors, "write_slots")
        writes = tl.where(piece.origin < piece.limit, writes, PADDING)
    passed, has_next = tl.where(piece.exists, piece.first - piece.origin, 0), piece.exists & (piece.end < piece.limit)
    return records.Segment(
        piece.first, piece.end - piece.first, passed, piece.origin // CHUNK + piece.sequence + passed // CHUNK, reads,
        tl.where(has_next, PADDING, writes), piece.is_bad | cannot_read | cannot_write, has_next,
    )  # fmt: skip


@triton.jit
def _checkpoint_slot(chunk, starts, indices, rows, every, errors):
    slot = tl.full((), PADDING, tl.int32)
    if rows is not None:
        if (chunk.first < chunk.end) & ((chunk.end - chunk.origin) % every == 0):
            start, number = tl.load(at(starts, (chunk.sequence,))), (chunk.end - chunk.origin) // every - 1
            is_bad = (start < 0) | (start >= (rows if indices is None else indices.shape[0]) - number)
            report(errors, "checkpoint_starts", is_bad)
            slot, _ = _find_slot(indices, start.to(tl.int32) + number, is_bad == 0, rows, errors, "checkpoint_slots")
    return slot


@triton.jit
def _load_gate(gate, token, head, inside):
    if gate is None:
        return tl.full(inside.shape, 1.0, tl.float32)
    else:
        return tl.load(at(gate, (token, head)), inside, 1.0).to(tl.float32)


@triton.jit
def _write_gates(gates, g, beta, A_log, dt_bias, token, head, inside):
    alpha, strength = _load_gate(g, token, head, inside), _load_gate(beta, token, head, inside)
    if A_log is not None:
        x = alpha + tl.load(at(dt_bias, (head,)), head < gates.shape[0]).to(tl.float32)
        rate = tl.exp(tl.load(at(A_log, (head,)), head < gates.shape[0]))
        alpha, strength = tl.where(inside, tl.exp(-rate * softplus(x)), 1.0), tl.sigmoid(strength)
    logs = (tl.log2(tl.maximum(alpha, LEAST_GATE)) * LOG_UNIT - 0.5).to(tl.int32)
    sums = tl.cumsum(logs, 0)
    to_end = tl.exp2((tl.sum(logs, 0)[None, :] - sums).to(tl.float32) * (1 / LOG_UNIT))
    # Joining twice interleaves the pairs, into the order of `Gates`.
    words = tl.join(tl.join(sums.to(tl.float32, bitcast=True), strength), tl.join(tl.cumprod(alpha, 0), to_end))
    pointers = at(gates, (head[:, :, None], token[:, :, None], tl.arange(0, 4)[None, None, :]))
    tl.store(pointers, words.reshape(inside.shape[0], inside.shape[1], 4), inside[:, :, None])


@triton.jit
def _fill_unowned(output, cu_seqlens, is_bad, first, first_head, CHUNK: tl.constexpr, HEADS: tl.constexpr):
    """Rows past the last sequence are padding, and become zero. After a bad `cu_seqlens`, all become NaN."""
    owned, place = tl.where(is_bad, 0, tl.load(at(cu_seqlens, (cu_seqlens.shape[0] - 1,)))), tl.arange(0, CHUNK)
    if (first + CHUNK > owned) & (tl.maximum(first, owned) < output.shape[0]):
        for head in range(first_head, tl.minimum(first_head + HEADS, output.shape[1])):
            for start in range(0, output.shape[2], 16):
                columns = start + tl.arange(0, 16)
                pointers, inside = rows_at(output, first, output.shape[0], head, output.shape[1], place, columns)
                tl.store(pointers, tl.where(is_bad, float("nan"), 0.0), inside & (first + place[:, None] >= owned))


@triton.jit
def prepare_chunks(
    g, beta, A_log, dt_bias, cu_seqlens, slots, write_slots, checkpoint_starts, checkpoint_slots, gates, chunks,
    segments, output, errors, initial_rows, final_rows, checkpoint_rows, step, every,
    CHUNK: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """A block takes `HEADS` heads of a chunk. Those after the last heads describe the segments."""
    index, first_head, tokens = tl.program_id(0), tl.program_id(1) * HEADS, output.shape[0]
    wait_for_inputs()
    if tl.program_id(1) == tl.num_programs(1) - 1:
        if index < segments.shape[0]:
            piece = _find_piece(cu_seqlens, index, step, tokens)
            report(errors, "cu_seqlens", piece.is_bad)
            segment = _describe_segment(piece, slots, write_slots, initial_rows, final_rows, errors, CHUNK)
            write_record(segments, index, segment, True)
    else:
        chunk = _find_piece(cu_seqlens, index, CHUNK, tokens)
        if first_head == 0:
            slot = _checkpoint_slot(chunk, checkpoint_starts, checkpoint_slots, checkpoint_rows, every, errors)
            write_record(chunks, index, (chunk.first, chunk.end - chunk.first, slot), True)
        token, head = chunk.first + tl.arange(0, CHUNK)[:, None], first_head + tl.arange(0, HEADS)[None, :]
        _write_gates(gates, g, beta, A_log, dt_bias, token, head, (token < chunk.end) & (head < gates.shape[0]))
        _fill_unowned(output, cu_seqlens, chunk.is_bad, index * CHUNK, first_head, CHUNK, HEADS)
