"""The softmax of a tile in two halves, of which the second needs no accumulator and so runs beside the next product."""

import math
import operator

from cutlass import Float32, cute

from fi_attention.gqa.kernels.cute_rows import SLACK, exp2, finite_or_zero
from fi_attention.gqa.kernels.hopper.softmax import Softmax, fold
from fi_core.kernels.cute_parts import by_row


class SplitSoftmax(Softmax):
    def __init__(self, config, scores, *others):
        super().__init__(config, scores, *others)
        self.exponents = cute.make_rmem_tensor(scores.shape, Float32)

    def open(self):
        self.peak.fill(-math.inf)
        self.total.fill(0.0)
        self.decay.fill(1.0)
        self.forget()

    def forget(self):
        """Until the next tile, all weights are zero."""
        self.exponents.fill(-math.inf)

    def late_scale(self, row):
        return self.scale[row] if self.scales_late else 1.0

    def is_steady(self):
        """Most tiles move no row's maximum, and then lanes need not exchange theirs."""
        self.decay.fill(1.0)
        low = [self.transform(row) * self.own_peak(row) < self.peak[row] + SLACK for row in range(2)]
        return cute.arch.vote_all_sync(low[0] & low[1])

    def adjust(self, visible):
        for row in range(2):
            self.raise_peak(row, self.late_scale(row), visible, False)
            self.total[row] *= self.decay[row]

    def keep_exponents(self):
        for row in range(2):
            shift = finite_or_zero(self.peak[row])
            by_row(self.exponents)[row, None].store(self.scores[row, None].load() * self.late_scale(row) - shift)

    def weights(self):
        """In the accumulator's order."""
        weights = [exp2(self.exponents[index]) for index in range(cute.size(self.exponents))]
        for row in range(2):
            self.total[row] += fold([x for index, x in enumerate(weights) if index // 2 % 2 == row], operator.add)
        return weights
