"""Combines the partial results of a plan's split tiles, in a fixed order."""

import triton
import triton.language as tl

from fi_attention.gqa.kernels.general.records import finite_or_zero, padded, read_record, store_rows
from fi_attention.gqa.kernels.work import Header, Merge
from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def _merge_rows(partials, merge, head, rows, GROUP: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr):
    """`PARTS` at a time, each a separate value, so that threads never have to meet."""
    columns = tl.arange(0, padded(SIZE))[None, :]
    peak, total = tl.full(rows.shape, -float("inf"), tl.float32), tl.zeros(rows.shape, tl.float32)
    values = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for first in tl.range(0, merge.parts, PARTS, num_stages=1):
        loaded, new_peak = (), peak
        for index in tl.static_range(PARTS):
            partial = at(partials, (merge.first_slot + first, head, rows)) + index * partials.stride[0]
            present = rows < tl.where(first + index < merge.parts, merge.q_count * GROUP, 0)
            log_sum = tl.load(partial + SIZE, present, -float("inf"))
            loaded += ((log_sum, tl.load(partial[:, None] + columns, present[:, None] & (columns < SIZE), 0.0)),)
            new_peak = tl.maximum(new_peak, log_sum)
        shift = finite_or_zero(new_peak)
        decay = tl.exp2(peak - shift)
        peak, total, values = new_peak, total * decay, values * decay[:, None]
        for index in tl.static_range(PARTS):
            weight = tl.exp2(loaded[index][0] - shift)
            total, values = total + weight, values + loaded[index][1] * weight[:, None]
    return values * (1 / tl.where(total == 0, 1.0, total))[:, None], peak + tl.log2(total)


@triton.jit
def _run_jobs(plan, partials, out, lse, merges, GROUP: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr):
    """Blocks take turns at jobs: `ROWS` rows of one merge, for one head."""
    heads, row_blocks = partials.shape[1], tl.cdiv(partials.shape[2], ROWS)
    for job in tl.range(tl.program_id(0), row_blocks * merges * heads, tl.num_programs(0), num_stages=1):
        head, first_row = job % heads, job // (heads * merges) * ROWS
        merge = Merge(*read_record(plan, plan.shape[0] - 1 - job // heads % merges, 4))
        if first_row < merge.q_count * GROUP:
            rows = first_row + tl.arange(0, ROWS)
            values, log_sums = _merge_rows(partials, merge, head, rows, GROUP, out.shape[2], PARTS)
            store_rows(values, log_sums, rows, merge.q_first, merge.q_count, head, out, lse, GROUP)


@triton.jit
def merge_splits(plan, partials, out, lse, GROUP: tl.constexpr, FEW_ROWS: tl.constexpr):
    """Few merges come in many parts, and many in few."""
    wait_for_inputs()
    merges = Header(*read_record(plan, 0, 6)).merges
    if merges * partials.shape[1] * partials.shape[2] <= 2 * FEW_ROWS * tl.num_programs(0):
        _run_jobs(plan, partials, out, lse, merges, GROUP, FEW_ROWS, 16)
    else:
        _run_jobs(plan, partials, out, lse, merges, GROUP, 4 * FEW_ROWS, 4)
