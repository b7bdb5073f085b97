"""A stable sort of slots by expert. Slot `t * k + j` is token t's choice j, and its place in the order is its row.

Each block sorts one run of slots, and then moves each past the slots of other runs that belong before it. No block
waits for another: it counts those slots itself, or in a long input adds up what `count_runs` found. Further blocks
write the tile list.
"""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def _local_experts(ids, slots, first_expert, experts, BINS: tl.constexpr):
    """`BINS` for a slot that has none, or does not exist."""
    top_k = ids.shape[1]
    given = tl.load(at(ids, (slots // top_k, slots % top_k)), slots < ids.shape[0] * top_k, -1)
    is_local = (given >= first_expert) & (given < first_expert + experts)
    return tl.where(is_local, given - first_expert, BINS).to(tl.int32)


@triton.jit
def _histogram(bins, BINS: tl.constexpr):
    return tl.histogram(bins, BINS, bins < BINS)


@triton.jit
def count_runs(ids, counts, first_expert, experts, RUN: tl.constexpr, BINS: tl.constexpr):
    run = tl.program_id(0)
    wait_for_inputs()
    expert = _local_experts(ids, run * RUN + tl.arange(0, RUN), first_expert, experts, BINS)
    tl.store(counts.ptr + run * BINS + tl.arange(0, BINS), _histogram(expert, BINS))


@triton.jit
def _count_others(ids, counts, run, first_expert, experts, RUN: tl.constexpr, BINS: tl.constexpr, STEP: tl.constexpr):
    """The slots of each expert in earlier runs, plus those of the expert before it in later runs.

    So the running sum at an expert is the number of other runs' slots that come before this run's slots of that expert.
    """
    slot_count, done = ids.shape[0] * ids.shape[1], 0
    if counts is None:
        found = tl.zeros((BINS,), tl.int32)
        while done < slot_count:
            slots = done + tl.arange(0, STEP)
            expert = _local_experts(ids, slots, first_expert, experts, BINS)
            found += _histogram(tl.where(slots // RUN == run, BINS, expert + (slots // RUN > run)), BINS)
            done += STEP
    else:
        parts, runs = tl.zeros((STEP, BINS), tl.int32), tl.cdiv(slot_count, RUN)
        while done < runs:
            other = done + tl.arange(0, STEP)[:, None]
            expert = tl.arange(0, BINS)[None, :] - (other > run)
            parts += tl.load(counts.ptr + other * BINS + expert, (other < runs) & (other != run) & (expert >= 0), 0)
            done += STEP
        found = tl.sum(parts, 0)
    return found


@triton.jit
def _list_tiles(tiles, sizes, slot_count, tile_rows, nth, step):
    """Write every `step`th tile of each expert, from its `nth`, in the form that fi-gemm's products read.

    The list's third word, which they ignore, gets the number of rows.
    """
    expert = tl.arange(0, sizes.shape[0])
    count = (sizes + tile_rows - 1) // tile_rows
    end, last_tile = tl.cumsum(sizes, 0), tl.cumsum(count, 0)
    if nth == 0:
        tl.store(tiles.ptr + tl.zeros_like(expert), last_tile, expert == sizes.shape[0] - 1)
        tl.store(tiles.ptr + 1, 0)
        tl.store(tiles.ptr + 2 + tl.zeros_like(expert), end, expert == sizes.shape[0] - 1)
    while nth * tile_rows < slot_count:
        record, left = tiles.ptr + 4 * (1 + last_tile - count + nth), sizes - nth * tile_rows
        tl.store(record, expert, left > 0)
        tl.store(record + 1, expert, left > 0)
        tl.store(record + 2, end - left, left > 0)
        tl.store(record + 3, tl.minimum(left, tile_rows), left > 0)
        nth += step


@triton.jit
def sort_slots(
    ids, counts, slot_rows, row_ids, tiles, first_expert, experts, tile_rows, first_row,
    RUN: tl.constexpr, BINS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`slot_rows` gets each slot's row plus `first_row`, or -1, and `row_ids` each row's token."""
    run, top_k = tl.program_id(0), ids.shape[1]
    slot_count = ids.shape[0] * top_k
    runs = tl.cdiv(slot_count, RUN)
    wait_for_inputs()
    expert = _local_experts(ids, run * RUN + tl.arange(0, RUN), first_expert, experts, BINS)
    others = _count_others(ids, counts, run, first_expert, experts, RUN, BINS, STEP)
    if run >= runs:  # every run is earlier, so these are the experts' sizes
        _list_tiles(tiles, others, slot_count, tile_rows, run - runs, tl.num_programs(0) - runs)
    else:
        keys = tl.sort(expert * RUN + tl.arange(0, RUN))
        slots, is_local = run * RUN + (keys & RUN - 1), keys < BINS * RUN
        rows = tl.arange(0, RUN) + tl.gather(tl.cumsum(others, 0), keys // RUN & BINS - 1, 0)
        tl.store(row_ids.ptr + rows, slots // top_k, is_local)
        place = at(slot_rows, (slots // top_k, slots % top_k))
        tl.store(place, tl.where(is_local, first_row + rows, -1), slots < slot_count)
