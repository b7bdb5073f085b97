"""Each token's weighted sum of its experts' rows."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def combine(results, slot_rows, weights, out, COLUMNS: tl.constexpr):
    """Sums in fp32, in the order of the slots. A slot whose row is -1 adds nothing, whatever its weight."""
    TOP_K: tl.constexpr = slot_rows.shape[1]
    WIDTH: tl.constexpr = out.shape[1]
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token, columns = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_inputs()
    # Loops of their own put all the loads in flight before any is used.
    rows, shares, values = (), (), ()
    for slot in tl.static_range(TOP_K):
        rows += (tl.load(at(slot_rows, (token, slot))),)
        shares += (1.0 if weights is None else tl.load(at(weights, (token, slot))).to(tl.float32),)
    for slot in tl.static_range(TOP_K):
        # Read once, so these should not push out the rows that the product left in L2.
        is_used = columns < tl.where(rows[slot] >= 0, WIDTH, 0)
        values += (tl.load(at(results, (rows[slot], columns)), is_used, 0.0, eviction_policy="evict_first"),)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        total += values[slot].to(tl.float32) * tl.where(rows[slot] >= 0, shares[slot], 0.0)
    tl.store(at(out, (token, columns)), total, columns < WIDTH)
