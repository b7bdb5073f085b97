"""Checks the groups' sizes and weight ids, and writes the tile list that tiles.py describes."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs

SCAN, STEP = tl.constexpr(1024), tl.constexpr(32)


@triton.jit
def _rows_in_window(group, groups, indptr, counts, all_rows, first_row, rows):
    """Where each group begins in the window, how many rows it has there, and whether its bounds are bad."""
    exists = group < groups
    start = tl.zeros_like(group).to(tl.int64)
    if indptr is not None:
        start = tl.load(at(indptr, (group,)), exists, 0).to(tl.int64)
        end = tl.load(at(indptr, (group + 1,)), exists, 0).to(tl.int64)
    elif counts is not None:
        end = tl.load(at(counts, (group,)), exists, 0).to(tl.int64)
    else:
        end = tl.where(exists, start + all_rows, 0)
    is_bad = (start < 0) | (end < start) | (end > all_rows)
    start, end = tl.where(is_bad, 0, start), tl.where(is_bad, all_rows, end)
    start = tl.minimum(tl.maximum(start - first_row, 0), rows).to(tl.int32)
    end = tl.minimum(tl.maximum(end - first_row, 0), rows).to(tl.int32)
    return start, end - start, is_bad


@triton.jit
def plan_tiles(
    indptr, counts, weight_ids, tiles, errors, groups, weights, all_rows, first_row, rows, tile_rows,
    GROUPS: tl.constexpr,
):  # fmt: skip
    """Each block lists the tiles of `GROUPS` groups. It counts the earlier ones itself, so none waits for another."""
    first_group = tl.program_id(0) * GROUPS
    group = first_group + tl.arange(0, GROUPS)
    wait_for_inputs()
    start, size, is_bad = _rows_in_window(group, groups, indptr, counts, all_rows, first_row, rows)
    weight = group
    if weight_ids is not None:
        given = tl.load(at(weight_ids, (group,)), group < groups, 0)
        is_known = (given >= 0) & (given < weights)
        report(errors, "weight_ids", ~is_known & ~is_bad & (size > 0))
        weight = tl.where(is_known, given, -1).to(tl.int32)
    weight = tl.where(is_bad, -1, weight)
    if counts is not None:
        report(errors, "counts", is_bad)

    earlier, faults = tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32)
    for scanned in range(0, groups, SCAN):
        other = scanned + tl.arange(0, SCAN)
        _, other_size, other_is_bad = _rows_in_window(other, groups, indptr, counts, all_rows, first_row, rows)
        earlier += tl.where(other < first_group, tl.cdiv(other_size, tile_rows), 0)
        faults |= other_is_bad.to(tl.int32)
    listed = tl.sum(earlier)
    if indptr is not None:
        report(errors, "indptr", is_bad)
        if tl.max(faults) != 0:
            # No row's owner is known, so the first group takes them all.
            start, size, weight = tl.zeros_like(start), tl.where(group == 0, rows, 0), tl.zeros_like(weight) - 1
            listed = tl.where(first_group == 0, 0, tl.cdiv(rows, tile_rows))

    count = tl.cdiv(size, tile_rows)
    place = 1 + listed + tl.cumsum(count, 0) - count
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(tiles.ptr, listed + tl.sum(count))
        tl.store(tiles.ptr + 1, 0)
    for written in range(0, tl.max(count), STEP):
        nth = written + tl.arange(0, STEP)[None, :]
        record, exists = at(tiles, (place[:, None] + nth,)), nth < count[:, None]
        tl.store(record, weight[:, None], exists)
        tl.store(record + 1, group[:, None], exists)
        tl.store(record + 2, start[:, None] + nth * tile_rows, exists)
        tl.store(record + 3, tl.minimum(size[:, None] - nth * tile_rows, tile_rows), exists)
