"""Combines the partial results of a plan's split tiles, in a fixed order."""

import triton
import triton.language as tl

from fi_attention.gqa.kernels.general.records import finite_or_zero, read_record, store_rows
from fi_attention.gqa.kernels.work import Header, Merge
from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def merge_splits(plan, partials, out, lse, GROUP: tl.constexpr, LOADS: tl.constexpr, COLUMNS: tl.constexpr):
    """A block loads `LOADS` partial rows at a time. Few merges come in many parts, and many in few."""
    wait_for_inputs()
    merges = Header(*read_record(plan, 0, 6)).merges
    if merges * partials.shape[1] * partials.shape[2] <= 4 * tl.num_programs(0):
        _merge(plan, partials, out, lse, merges, GROUP, 2, LOADS // 2, COLUMNS)
    else:
        _merge(plan, partials, out, lse, merges, GROUP, 8, LOADS // 8, COLUMNS)


@triton.jit
def _merge(
    plan, partials, out, lse, merges,
    GROUP: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Blocks take turns at jobs: `ROWS` rows of one merge, for one head."""
    V_SIZE: tl.constexpr = out.shape[2]
    heads, row_blocks = partials.shape[1], partials.shape[2] // ROWS
    columns = tl.arange(0, COLUMNS)[None, None, :]
    for job in tl.range(tl.program_id(0), row_blocks * merges * heads, tl.num_programs(0), num_stages=1):
        head, first_row = job % heads, job // (heads * merges) * ROWS
        merge = Merge(*read_record(plan, plan.shape[0] - 1 - job // heads % merges, 4))
        if first_row < merge.q_count * GROUP:
            rows = first_row + tl.arange(0, ROWS)
            peak = tl.full((ROWS,), -float("inf"), tl.float32)
            total = tl.zeros((ROWS,), tl.float32)
            values = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in tl.range(0, merge.parts, PARTS, num_stages=1):
                part = first + tl.arange(0, PARTS)[None, :, None]
                partial = at(partials, (merge.first_slot + part, head, rows[:, None, None]))
                present = (part < merge.parts) & (rows[:, None, None] < merge.q_count * GROUP)
                part_values = tl.load(partial + columns, present & (columns < V_SIZE), 0.0)
                log_sums = tl.reshape(tl.load(partial + V_SIZE, present, -float("inf")), (ROWS, PARTS))
                new_peak = tl.maximum(peak, tl.max(log_sums, 1))
                shift = finite_or_zero(new_peak)
                weights, decay = tl.exp2(log_sums - shift[:, None]), tl.exp2(peak - shift)
                values = values * decay[:, None] + tl.sum(part_values * weights[:, :, None], 1)
                peak, total = new_peak, total * decay + tl.sum(weights, 1)
            values /= tl.where(total == 0, 1.0, total)[:, None]
            store_rows(values, peak + tl.log2(total), rows, merge.q_first, merge.q_count, head, out, lse, GROUP)
