"""Combines the partial results of split tiles, in a fixed order."""

import triton
import triton.language as tl

from fi_attention.gqa.kernels.records import finite_or_zero, read_record, store_rows
from fi_attention.gqa.kernels.work import Merge
from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def merge_splits(
    merges, partials, out, lse, GROUP: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The grid is (records at a time, heads, blocks of `ROWS` rows in a tile)."""
    V_SIZE: tl.constexpr = out.shape[2]
    head, rows = tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, None, :]
    wait_for_inputs()
    for index in tl.range(tl.program_id(0), merges.shape[0], tl.num_programs(0), num_stages=1):
        merge = Merge(*read_record(merges, index, 5))
        if (merge.parts > 1) & (tl.program_id(2) * ROWS < merge.q_count * GROUP):
            peak = tl.full((ROWS,), -float("inf"), tl.float32)
            total = tl.zeros((ROWS,), tl.float32)
            values = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in tl.range(0, merge.parts, PARTS, num_stages=1):
                part = first + tl.arange(0, PARTS)[None, :, None]
                slot = tl.where(part == 0, merge.first_slot, merge.next_slot + part - 1)
                partial = at(partials, (slot, head, rows[:, None, None]))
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
