"""The shared memory of Hopper's kernel. Each stage holds one chunk, from its load until its output is stored."""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.memory import SmemAllocator

from fi_attention.delta_prefill.kernels.records import Gates
from fi_core.kernels.cute_parts import allocate_tiles, load_shared, make_ring

CHUNK, SIZE, STAGES = 64, 128, 3
GATE_BYTES = 4 * len(Gates._fields)
# The solver's numbers for each token. The first three are the factors of `records`.
KEY_FACTOR, QUERY_FACTOR, STATE_FACTOR, DECAY, LOG_DECAY, WEIGHT, KEY_NORM, QUERY_NORM = KINDS = range(8)


class Factors(NamedTuple):
    """They lie in the order in which a lane meets them as columns of an accumulator."""

    numbers: Any  # (place, kind, stage)

    def _place(self, token):
        return token & 49 | (token & 6) << 1 | (token & 8) >> 2

    def write(self, kind, stage, token, value):
        self.numbers[self._place(token), kind, stage] = value

    def read(self, kind, stage, token):
        return self.numbers[self._place(token), kind, stage]

    def of_block(self, kind, stage, block):
        """For each of a lane's eight sums in 16 columns."""
        first = self.numbers.iterator + self.numbers.layout((16 * block + 4 * (cute.arch.lane_idx() & 3), kind, stage))
        words = load_shared(Int32(first.toint()))
        return [words[index // 4 * 2 + index % 2].bitcast(Float32) for index in range(8)]


class Shared(NamedTuple):
    q: Any
    k: Any
    v: Any  # and then the output
    scores: Any
    inverse: Any
    lower: Any  # the solver's own
    gates: Any
    factors: Any
    ring: Any
    solved: Any  # full when the solver is done with a step of the ring


def allocate(dtype, has_output):
    allocator = SmemAllocator()
    tiles = partial(allocate_tiles, allocator, dtype, CHUNK)

    def floats(*shape):
        return allocator.allocate_tensor(Float32, cute.make_layout(shape), 16)

    return Shared(
        q=tiles(SIZE, STAGES) if has_output else None,
        k=tiles(SIZE, STAGES),
        v=tiles(SIZE, STAGES),
        scores=tiles(CHUNK, STAGES) if has_output else None,
        inverse=tiles(CHUNK, STAGES),
        lower=allocate_tiles(allocator, cutlass.Float16, CHUNK, CHUNK),
        gates=floats(len(Gates._fields), CHUNK, STAGES),
        factors=Factors(floats(CHUNK, len(KINDS), STAGES)),
        ring=make_ring(allocator, STAGES),
        solved=make_ring(allocator, STAGES),
    )


def start_of(buffer, stage):
    return buffer.iterator + buffer.layout((0, 0, stage))
