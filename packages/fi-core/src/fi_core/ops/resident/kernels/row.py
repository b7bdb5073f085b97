"""A row in a cluster's shared memory.

Each warp has a run of neighbouring groups, its *steps*, which no other warp touches. In a step, a lane has 8
neighbouring tokens. What is masked, dropped or past the end is NaN, which fails every comparison.
"""

import math

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from fi_core.kernels.cute_parts import copy_or_zero, copy_word, divide, load_bytes, pick
from fi_core.ops.resident.kernels.lanes import (
    BEYOND,
    across_lanes,
    add,
    choose,
    highest_bit,
    key_of,
    largest,
    lowest_bit,
    sum_of_lanes,
    value_of,
)
from fi_core.ops.resident.kernels.layout import EACH, GROUP
from fi_core.ops.resident.kernels.memory import load_values, store_values


class Row:
    def __init__(self, cluster, dtype, source, length, mask=None):
        """`source` and `mask` are global addresses."""
        layout = cluster.layout
        self.cluster, self.lane, self.dtype, self.itemsize = cluster, cluster.lane, dtype, layout.itemsize
        self.source, self.length, self.mask = source, length, mask
        stride, _ = divide(((length + GROUP - 1) >> 8) + layout.warps - 1, layout.warps)
        self.first = cluster.warp * stride * GROUP
        self.tokens = cutlass.max(cutlass.min(length - self.first, stride * GROUP), 0)
        self.steps = (self.tokens + GROUP - 1) >> 8
        self.start = cluster.shared + layout.values + cluster.warp_in_block * stride * layout.step_bytes
        self.maximum = cute.make_rmem_tensor(1, Int32)  # lane `step` has a key that nothing in that step exceeds
        self.maximum.fill(BEYOND)
        self.start_loading()

    def address(self, step, token):
        """Swizzled for 32-bit values, of which a lane has 32 bytes."""
        offset = token * self.itemsize
        return self.start + step * self.cluster.layout.step_bytes + (offset ^ (offset >> 3 & 16) * (self.itemsize // 4))

    def runs(self, count):
        """Where a lane's runs of `count` tokens start, if each access of the warp is to be contiguous."""
        return [first + count * self.lane for first in range(0, GROUP, 32 * count)]

    def whole_steps(self, address):
        """How many steps can use 16-byte accesses, for a row at a global address."""
        return pick(Int32(address) & 15 == 0, self.tokens >> 8, 0)

    def offset(self, step, token, itemsize):
        return Int64(self.first + step * GROUP + token) * itemsize

    @cute.jit
    def start_loading(self):
        whole = self.whole_steps(self.source)
        for step in cutlass.range(whole, unroll=1):
            self._copy(step)
        if const_expr(self.mask is not None):
            for word in cutlass.range(self.lane, (self.tokens + 31) >> 5, 32, unroll=1):
                copy_word(self._mask_of(word >> 3) + 4 * (word & 7), self.mask + (self.first >> 3) + 4 * word, 4)
        for step in cutlass.range(whole, self.steps, unroll=1):
            self._copy_singly(step)

    def _copy(self, step):
        for token in self.runs(16 // self.itemsize):
            copy_or_zero(self.address(step, token), self.source + self.offset(step, token, self.itemsize), Int32(1))

    def _copy_singly(self, step):
        last = self.tokens - 1 - step * GROUP
        sources = [self.source + self.offset(step, cutlass.min(x, last), self.itemsize) for x in self.runs(1)]
        values = [load_values("global", source, self.dtype, 1)[0] for source in sources]
        for token, value in zip(self.runs(1), values, strict=True):
            store_values("shared", self.address(step, token), self.dtype, [choose(token <= last, value, math.nan)])

    def _mask_of(self, step):
        return self.address(step, 0) + GROUP * self.itemsize

    def finish_loading(self):
        self.cluster.join()
        cute.arch.inline_ptx("cp.async.wait_all;")
        cute.arch.sync_warp()

    def _vectors(self, step):
        return [self.address(step, EACH * self.lane + first) for first in range(0, EACH, 16 // self.itemsize)]

    def read(self, step):
        return [x for at in self._vectors(step) for x in load_values("shared", at, self.dtype, 16 // self.itemsize)]

    def write(self, step, values):
        count = 16 // self.itemsize
        for index, address in enumerate(self._vectors(step)):
            store_values("shared", address, self.dtype, values[index * count : (index + 1) * count])

    def _steps_reaching(self, cut):
        return Int32(cute.arch.vote_ballot_sync((self.lane < self.steps) & (self.maximum[0] >= cut)))

    @cute.jit
    def fold(self, cut, visit: cutlass.Constexpr, state):
        """`state = visit(state, step, values)` in order, for the steps in which a key may reach `cut`."""
        pending = self._steps_reaching(cut)
        while pending != 0:
            step = lowest_bit(pending)
            pending &= pending - 1
            state = visit(state, step, self.read(step))
        return state

    @cute.jit
    def fold_pairs(self, cut, visit: cutlass.Constexpr, state):
        """The same from both ends at once, which hides the latency of shuffles. The middle step may come twice."""
        pending = self._steps_reaching(cut)
        while pending != 0:
            low, high = lowest_bit(pending), highest_bit(pending)
            pending &= pending - 1 & ~(1 << high)
            at_low, at_high = self.read(low), self.read(high)
            state = visit(visit(state, low, at_low), high, at_high)
        return state

    def find_maxima(self):
        """Applies the mask and notes each step's maximum, so that later passes skip most. Returns each lane's."""

        def visit(state, step, values):
            if self.mask is not None:
                [bits] = load_bytes("shared", self._mask_of(step) + self.lane, 1)
                values = [choose(bits & 1 << index != 0, x, math.nan) for index, x in enumerate(values)]
                self.write(step, values)
            key = key_of(largest(values))
            return cutlass.max(state[0], key), pick(self.lane == step, across_lanes("max", key), state[1])

        of_lane, self.maximum[0] = self.fold_pairs(Int32(0), visit, (key_of(Float32(-math.inf)), Int32(0)))
        return of_lane

    def group_masses(self, cut, weigh):
        """In lane `step`, the weight of that step's values that reach the key `cut`."""
        least = value_of(cut)

        def visit(masses, step, values):
            mass = sum_of_lanes(add([choose(x >= least, weigh(x), 0.0) for x in values]))
            return choose(self.lane == step, mass, masses)

        return self.fold_pairs(cut, visit, Float32(0))

    def warp_mass(self, cut, weigh):
        least = value_of(cut)

        def visit(mass, _, values):
            return mass + add([choose(x >= least, weigh(x), 0.0) for x in values])

        return sum_of_lanes(self.fold(cut, visit, Float32(0)))

    def mass(self, cut, weigh):
        """Of the whole row."""
        return self.cluster.total(*self.cluster.share(self.warp_mass(cut, weigh).bitcast(Int32)))
