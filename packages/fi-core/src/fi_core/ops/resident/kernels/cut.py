"""Exact cuts through a row: the k-th largest value, or the edge of a nucleus. All are keys.

A histogram of the keys between two bounds gives the bin that holds the cut, and that bin is the next one's range.
"""

import functools
import math

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute

from fi_core.kernels.cute_parts import computed_here, load_bytes, pick, running_sum, store_bytes
from fi_core.ops.resident.kernels.lanes import (
    BEYOND,
    MINUS_INFINITY,
    across_lanes,
    add,
    choose,
    float_if,
    highest_bit,
    if_any_lane,
    inverse,
    key_of,
    value_of,
)
from fi_core.ops.resident.kernels.layout import BINS, EACH, GROUP, VERDICT
from fi_core.ops.resident.kernels.settings import as_they_are

_WHOLE_MASS = 2.0**30  # masses are added as integers, so that their order does not matter


def is_extreme(key):
    """Whether probabilities of this size must be rescaled, so that their sums and scores stay in fp32's range."""
    return (key > 0) & (Uint32(key - (127 - 40 << 23)) > 80 << 23)


class Cutter:
    def __init__(self, row, holds_probabilities):
        self.row, self.cluster, self.lane = row, row.cluster, row.lane
        self.holds_probabilities = holds_probabilities
        self.grain = {Float32: 0, cutlass.Float16: 13, cutlass.BFloat16: 16}[row.dtype]  # bits that are 0 in every key
        self.floor = Int32((0 if holds_probabilities else MINUS_INFINITY) + (1 << self.grain))  # the least live key

    @cute.jit
    def survey(self, k, weigher: cutlass.Constexpr = as_they_are, wants_mass=False):
        """The first pass. Gives the largest key, what `top_k` needs for a bound, and if wanted the live values' weight.

        `weigher(top)` gives the function that weighs values against the key `top`.
        """
        top, evidence, mass = self._survey(k, weigher, wants_mass)
        if const_expr(self.holds_probabilities):
            if is_extreme(top):
                self._rescale(value_of(top))
                top, evidence, mass = self._survey(k, weigher, wants_mass)
        return top, evidence, mass

    def _rescale(self, top):
        def visit(state, step, values):
            factor = choose(top < 1, 2.0**64, 2.0**-64)
            self.row.write(step, [choose(top == math.inf, Float32(x == top), x * factor) for x in values])
            return state

        self.row.fold(self.floor, visit, Int32(0))

    def _survey(self, k, weigher, wants_mass):
        warps, key = self.cluster.layout.warps, self.row.find_maxima()
        top, rank = across_lanes("max", key), Int32(16)
        for distance in (1, 2, 4, 8):
            is_spare = k <= warps * (8 // distance)
            key = pick(is_spare, cutlass.max(key, cute.arch.shuffle_sync_bfly(key, distance)), key)
            rank = pick(is_spare, 8 // distance, rank)
        # At least `rank` keys of each half of the warp reach its witness.
        halves = [across_lanes("min", pick(self.lane >> 4 == half, key, BEYOND)) for half in (0, 1)]
        mass = float_if(wants_mass, lambda: self.row.warp_mass(self.floor, weigher(top)))
        tops, masses, *witnesses = self.cluster.share(top, mass.bitcast(Int32), *halves)
        row_top = across_lanes("max", functools.reduce(cutlass.max, tops))

        def row_mass():
            if self.holds_probabilities:
                return self.cluster.total(masses)
            factors = [weigher(row_top)(value_of(key)) for key in tops]  # each warp weighed against its own top
            return self.cluster.total(
                [(x.bitcast(Float32) * y).bitcast(Int32) for x, y in zip(masses, factors, strict=True)]
            )

        return row_top, (witnesses, (k + rank - 1) >> highest_bit(rank)), float_if(wants_mass, row_mass)

    @cute.jit
    def _bound(self, top, witnesses, needed):
        """A key that `needed` of the witnesses reach, and not many more. With too few, a guess."""
        is_enough = 2 * needed <= 3 * self.cluster.layout.warps  # each has two, and the lowest are poor bounds
        reach = ((16 if self.holds_probabilities else 4) << 23) - (1 << self.grain)  # in binades
        low = across_lanes("min", functools.reduce(cutlass.min, witnesses[0] + witnesses[1]))
        low = pick(is_enough, cutlass.max(low, self.floor), cutlass.max(top, self.floor + reach) - reach)
        high, tries = top, pick(is_enough, 12, 0)
        while (tries > 0) & (low < high):
            middle = (low >> 1) + (high >> 1)
            reaching = self._count_reaching(witnesses, middle)
            low, high = pick(reaching >= needed, middle, low), pick(reaching >= needed, high, middle)
            tries = pick(Uint32(reaching - needed) <= Uint32(needed >> 1), 0, tries - 1)
        return low & -1 << self.grain

    def _count_reaching(self, witnesses, key):
        return self.cluster.count([Int32(a >= key) + Int32(b >= key) for a, b in zip(*witnesses, strict=True)])

    def top_k(self, k, top, evidence):
        """The cut, and how many more than `k` live values reach it. If any do, they equal it."""
        witnesses, needed = evidence
        zoom = pick(2 * needed >= k, 2, 0)  # a witness of one or two keys lies close below the cut
        return self._narrow(self._bound(top, witnesses, needed), top, k, lambda *_: Int32(1), zoom)

    def nucleus(self, p, top, total):
        """The largest key that values of `p` times the row's `total` reach."""
        negligible = (1 - p) * total * inverse(Float32(2 * self.row.length))
        low = cutlass.max(cutlass.min(key_of(negligible), top) & -1 << self.grain, self.floor)
        scale, needed = _WHOLE_MASS * inverse(total), cutlass.max(_floor_of(p, _WHOLE_MASS, 0.999), 1)

        def amount_of(value, index):
            """Each place rounds at its own fraction, so that many tiny masses still add up."""
            return _floor_of(value, scale, Float32(EACH * computed_here(self.lane) + index) / GROUP)

        return self._narrow(low, top, needed, amount_of, Int32(0))[0]

    @cute.jit
    def _narrow(self, low, top, needed, amount_of: cutlass.Constexpr, zoom):
        """`low` need only be a guess. The first bins are `2 ** zoom` times finer, and the last takes the rest."""
        span, excess, is_open = Uint32(cutlass.max(top, low) - low), Int32(0), Boolean(True)
        while is_open:
            shift = cutlass.max(highest_bit(span) - 7 - zoom, self.grain)
            self._fill_bins(low, span, shift, amount_of)
            index, above, inside = self._find_bin(needed)
            low, span = low + (index << shift), span - Uint32(index << shift)
            span = cutlass.min(span, Uint32(pick(index == BINS - 1, -1, (1 << shift) - 1)))
            needed, zoom = needed - above, Int32(0)
            excess = inside - needed
            is_open = (span >> self.grain > 0) & (excess > 0)
            if (excess < 0) & (low > self.floor):
                low, span, needed, is_open = self.floor, Uint32(low - 1 - self.floor), -excess, Boolean(True)
        return low, excess

    def _fill_bins(self, low, span, shift, amount_of):
        def visit(state, _, values):
            distances = [Uint32(key_of(value) - low) for value in values]
            if_any_lane(functools.reduce(cutlass.min, distances) <= span, add_all, values, distances)
            return state

        def add_all(values, distances):
            for index, distance in enumerate(distances):
                found = Int32(cutlass.min(distance >> Uint32(shift), Uint32(BINS - 1)))
                self.cluster.add_to_bin(found, amount_of(values[index], index), distance <= span)

        self.row.fold(low, visit, Int32(0))

    @cute.jit
    def _find_bin(self, needed):
        """The highest bin at which the sum from the top reaches `needed`, or else 0; what is above it; and in it."""
        verdict = self.cluster.shared + VERDICT
        cute.arch.sync_threads()
        if self.cluster.warp_in_block == 0:
            self._judge(needed, verdict)
        cute.arch.sync_threads()
        return load_bytes("shared", verdict, 16)[:3]

    def _judge(self, needed, verdict):
        amounts, first = self.cluster.merge_bins(), 8 * computed_here(self.lane)
        above = across_lanes("add", add(amounts)) - running_sum(add(amounts))
        for index, amount in reversed(list(enumerate(amounts))):
            is_cut = (above < needed) & ((above + amount >= needed) | (first + index == 0))
            store_bytes("shared", verdict, 16, [first + index, above, amount, 0], is_cut)
            above += amount

    def drop_ties(self, cut, excess, last_wins=False):
        """Erases `excess` of the values at `cut`. Returns how many values reach it in the warps before this one."""
        least = value_of(cut)

        def visit(counts, _, values):
            return counts[0] + add([Int32(x >= least) for x in values]), counts[1] + add(
                [Int32(x == least) for x in values]
            )

        reaching, tied = (across_lanes("add", x) for x in self.row.fold(cut, visit, (Int32(0), Int32(0))))
        all_reaching, all_tied = self.cluster.share(reaching, tied)
        before = self.cluster.count(all_tied, self.cluster.warp)
        first = (
            pick(Boolean(last_wins), 0, self.cluster.count(all_tied) - excess) - before
        )  # to drop, among this warp's ties

        def erase(seen, step, values):
            count = add([Int32(x == least) for x in values])
            place, kept = seen + running_sum(count) - count - first, []
            for value in values:
                kept.append(choose((value == least) & (Uint32(place) < Uint32(excess)), math.nan, value))
                place += Int32(value == least)
            self.row.write(step, kept)
            return seen + across_lanes("add", count)

        is_hit = cutlass.max(first, 0) < cutlass.min(first + excess, tied)
        self.row.fold(pick(is_hit, cut, BEYOND), erase, Int32(0))
        dropped = cutlass.max(cutlass.min(-first, excess), 0)
        return self.cluster.count(all_reaching, self.cluster.warp) - dropped

    @cute.jit
    def keep_top_k(self, k, top, evidence):
        """Afterwards, the values that reach the result are the top `k` live ones."""
        cut, excess = self.top_k(k, top, evidence)
        if excess > 0:
            self.drop_ties(cut, excess)
        return cut


def _floor_of(a, b, c):
    """Of `a * b + c`."""
    text = "{ .reg .f32 x; fma.rm.f32 x, {$r0}, {$r1}, {$r2}; cvt.rmi.s32.f32 {$w0}, x; }"
    return cute.arch.inline_ptx(text, write_only_types=[Int32], read_only_args=[Float32(x) for x in (a, b, c)])
