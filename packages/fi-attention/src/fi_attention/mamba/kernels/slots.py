"""Where a sequence's tokens and states lie."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at


@triton.jit
def packed_tokens(cu_seqlens, sequence, tokens):
    """The first token, the length, and whether the entries were bad. One more sequence holds the unowned tokens."""
    start = tl.load(at(cu_seqlens, (sequence,)))
    end = tl.load(at(cu_seqlens, (sequence + 1,)), sequence + 1 < cu_seqlens.shape[0], tokens)
    is_bad = (start < 0) | (end < start) | (end > tokens) | ((sequence == 0) & (start != 0))
    start = tl.where(sequence == 0, 0, tl.minimum(tl.maximum(start, 0), tokens))
    return start.to(tl.int32), (tl.minimum(tl.maximum(end, start), tokens) - start).to(tl.int32), is_bad


@triton.jit
def find_slot(table, sequence, column, slots, pad_slot_id):
    """A slot, whether it can be used, and whether it is bad. Padding is neither. Without a table it is `sequence`."""
    if table is None:
        slot, is_named = sequence, sequence >= 0
    else:
        if len(table.shape) == 2:
            # The caller reports a column past the end.
            slot = tl.load(at(table, (sequence, tl.minimum(column, table.shape[1] - 1))))
        else:
            slot = tl.load(at(table, (sequence,)))
        is_named = slot != pad_slot_id
    exists = (slot >= 0) & (slot < slots)
    return slot, is_named & exists, is_named & ~exists
