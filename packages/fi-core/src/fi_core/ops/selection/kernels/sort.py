"""A stable sort of short rows, in place: one program holds a row in its registers."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs
from fi_core.ops.sampling.kernels.select import key_of


@triton.jit
def _order_pairs(keys, BIT: tl.constexpr):
    """Put the smaller key first, in each two places that differ in `BIT`."""
    pairs = keys.reshape(keys.shape[0] >> BIT + 1, 2, 1 << BIT)
    partners = tl.sum(pairs, 1, keep_dims=True) - pairs  # this compiles to a plain exchange
    is_second = tl.arange(0, 2)[None, :, None] == 1
    return tl.where((pairs > partners) == is_second, pairs, partners).reshape(keys.shape[0])


@triton.jit
def _ascending(keys, BITS: tl.constexpr):
    """A bitonic sort. The runs that must descend are inverted meanwhile, which saves a test in each step."""
    places = tl.arange(0, 1 << BITS)
    for stage in tl.static_range(1, BITS + 1):
        inversion = -(places >> stage & 1)
        keys ^= inversion
        for step in tl.static_range(stage):
            keys = _order_pairs(keys, stage - 1 - step)
        keys ^= inversion
    return keys


@triton.jit
def sort_rows(values, indices, BITS: tl.constexpr, THREADS: tl.constexpr):
    SIZE: tl.constexpr = 1 << BITS
    row, places = tl.program_id(0), tl.arange(0, SIZE)
    inside = places < values.shape[1]
    wait_for_inputs()
    found = tl.load(at(values, (row, places)), inside, float("-inf"))
    # Each place rides below its key. That of a 16-bit value ends in 13 zero bits, which is room enough.
    tl.static_assert(BITS <= 13)
    keys = -key_of(found.to(tl.float32))
    if found.dtype == tl.float32:
        keys = keys.to(tl.int64) << BITS
    # Most steps pair close neighbours, so those become each thread's own keys. No data moves.
    keys = (keys + places).reshape(SIZE // THREADS, THREADS).trans().reshape(SIZE)
    sources = _ascending(keys, BITS).to(tl.int32) & (SIZE - 1)
    moved_values = tl.load(at(values, (row, sources)), inside)
    moved_indices = tl.load(at(indices, (row, sources)), inside)
    tl.debug_barrier()  # every thread has read before any overwrites
    tl.store(at(values, (row, places)), moved_values, inside)
    tl.store(at(indices, (row, places)), moved_indices, inside)
