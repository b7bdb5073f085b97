"""The general selection: one program bisects a row for its k-th largest key, and writes the winners in order."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs
from fi_core.ops.sampling.kernels.select import BEYOND, DEAD, Entries, Row, bisect, key_of


@triton.jit
def _of_row(vector, row, default):
    if vector is None:
        return tl.cast(default, tl.int64)
    else:
        return tl.load(at(vector, (row,))).to(tl.int64)


@triton.jit
def _is_outside(index, end, errors, ARGUMENT: tl.constexpr):
    is_bad = (index < 0) | (index >= end)
    report(errors, ARGUMENT, is_bad)
    return is_bad


@triton.jit
def _slots_in_pages(page_table, table_row, shift, page_size, places, is_kept, errors):
    columns = shift + places // page_size
    is_inside = (columns >= 0) & (columns < page_table.shape[1])
    pages = tl.load(at(page_table, (table_row, columns)), is_kept & is_inside, 0)
    slots = pages.to(tl.int64) * page_size + places % page_size
    is_sound = is_inside & (pages.to(tl.int32) == pages) & (slots.to(tl.int32) == slots)
    report(errors, "page_table", is_kept & ~is_sound)
    return tl.where(is_sound, slots.to(tl.int32), -1)


@triton.jit
def _write(output, row, slots, results, mask):
    if output is not None:
        tl.store(at(output, (row, slots)), results, mask)


@triton.jit
def choose(
    scores,
    starts,
    lengths,
    offsets,
    page_table,
    table_rows,
    table_starts,
    values,
    indices,
    mapped,
    last_wins,
    page_size,
    k,
    errors,
    LANES: tl.constexpr,
):
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    wait_for_inputs()
    start = _of_row(starts, row, 0)
    room = scores.shape[1] - start
    length, table_row = _of_row(lengths, row, room), _of_row(table_rows, row, row)
    shift = _of_row(offsets, row, 0) + _of_row(table_starts, row, 0)
    is_bad = _is_outside(start, tl.cast(scores.shape[1], tl.int64) + 1, errors, "starts")
    if not is_bad:
        is_bad = _is_outside(length, room + 1, errors, "lengths")
    if offsets is not None:
        half = tl.cast(2**31, tl.int64)  # of int32's range, which must hold the row's indices
        is_bad |= _is_outside(shift + half, 2 * half - tl.where(is_bad, 0, length) + 1, errors, "offsets")
    if page_table is not None:
        is_bad |= _is_outside(table_row, page_table.shape[0], errors, "table_rows")
    length = tl.where(is_bad, 0, length).to(tl.int32)

    source = Row(at(scores, (row, start)), scores.stride[1], length)
    every = Entries(source, None, 1, length, lanes)
    cut, reaching, exceeding = bisect(every, k, 0, tl.cast(DEAD, tl.int32), tl.cast(-DEAD, tl.int32))
    # Of the entries at the cut, `wanted` are kept, after the first `skipped`.
    wanted = tl.where(reaching > k, k - exceeding, BEYOND)
    skipped = tl.where((reaching > k) & (last_wins != 0), reaching - k, 0)

    larger, tied = tl.cast(0, tl.int32), -skipped
    for first in range(0, length, LANES):
        places = first + lanes
        found = tl.load(at(scores, (row, start + places)), places < length, float("-inf"))
        keys = key_of(found.to(tl.float32))
        # One scan counts the larger keys, in the low half, and the tied ones.
        marks = tl.where(keys > cut, 1, tl.where((keys == cut) & (places < length), 0x10000, 0))
        earlier, total = tl.cumsum(marks) - marks, tl.sum(marks)
        turn = tied + (earlier >> 16)
        is_kept = (marks == 1) | ((marks > 1) & (turn >= 0) & (turn < wanted))
        slots = larger + (earlier & 0xFFFF) + tl.minimum(tl.maximum(turn, 0), wanted)
        is_kept &= slots < k  # even if another stream changes the scores between passes
        _write(values, row, slots, found, is_kept)
        _write(indices, row, slots, places, is_kept)
        if page_table is None:
            targets = places + shift
        else:
            targets = _slots_in_pages(page_table, table_row, shift, page_size, places, is_kept, errors)
        _write(mapped, row, slots, targets, is_kept)
        larger, tied = larger + (total & 0xFFFF), tied + (total >> 16)

    for first in range(length, k, LANES):
        _write(values, row, first + lanes, float("-inf"), first + lanes < k)
        _write(indices, row, first + lanes, -1, first + lanes < k)
        _write(mapped, row, first + lanes, -1, first + lanes < k)
