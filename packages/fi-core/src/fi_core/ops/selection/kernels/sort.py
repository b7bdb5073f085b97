"""A stable sort of short rows, in place: one program holds a row in its registers."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs
from fi_core.ops.sampling.kernels.select import key_of


@triton.jit
def sort_rows(values, indices, SIZE: tl.constexpr):
    row, places = tl.program_id(0), tl.arange(0, SIZE)
    inside = places < values.shape[1]
    wait_for_inputs()
    found = tl.load(at(values, (row, places)), inside, float("-inf"))
    # Each place rides below its key. That of a 16-bit value ends in 13 zero bits, which is room enough.
    tl.static_assert(SIZE <= 2**13)
    keys = -key_of(found.to(tl.float32))
    if found.dtype == tl.float32:
        keys = keys.to(tl.int64) * SIZE
    sources = tl.sort(keys + places).to(tl.int32) & (SIZE - 1)
    moved_values = tl.load(at(values, (row, sources)), inside)
    moved_indices = tl.load(at(indices, (row, sources)), inside)
    tl.debug_barrier()  # every thread has read before any overwrites
    tl.store(at(values, (row, places)), moved_values, inside)
    tl.store(at(indices, (row, places)), moved_indices, inside)
