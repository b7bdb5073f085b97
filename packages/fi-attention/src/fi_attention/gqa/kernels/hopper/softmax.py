"""Turns a warp's products into weights, tile by tile. Each thread has parts of two rows."""

import math
import operator

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from fi_attention.gqa.kernels import cute_rows
from fi_attention.gqa.kernels.cute_rows import SLACK, across, choose, exp2, finite_or_zero, place_of
from fi_attention.gqa.kernels.cute_sight import row_of, visible_keys
from fi_core.kernels.cute_parts import by_row


def fold(values, combine):
    """Four chains, because one would leave the warp waiting on each result."""
    chains = values[:4]
    for index, value in enumerate(values[4:]):
        chains[index % 4] = combine(chains[index % 4], value)
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]))


class Softmax:
    def __init__(self, config, scores, first_row, rule, scoring, wants_lse):
        self.wants_lse = wants_lse
        self.config, self.first_row, self.rule, self.scoring = config, first_row, rule, scoring
        self.scores, self.columns, self.lane = by_row(scores), range(config.keys // 4), cute.arch.lane_idx()
        self.peak, self.total, self.decay, self.log_sum, self.factor, self.scale = (
            cute.make_rmem_tensor(2, Float32) for _ in range(6)
        )
        # A scale that is known to be positive waits until after the maximum, where it costs nothing.
        self.scales_late = scoring.soft_cap is None and scoring.device_scale is None
        self.scale.fill(cute_rows.scaled(scoring.scale, scoring.device_scale))

    def rescale(self, row, factor):
        """For queries that were divided by `factor`."""
        scale = cute_rows.scaled(self.scoring.scale, self.scoring.device_scale) * factor
        self.scale[row] = cute.arch.fmax(scale, 1e-37) if self.scales_late else scale  # 0 would turn -inf into NaN

    def find_visible(self, piece, sight, tile):
        """For each row, the bits of the 32 keys that this lane looks up for its four."""
        first = piece.key_first + tile * self.config.keys + 32 * (self.lane & self.config.keys // 32 - 1)
        queries = [Int32(Uint32(self.first_row + 8 * row) // self.config.group) for row in range(2)]
        if self.rule.bits is not None:
            queries = [cutlass.min(query, piece.q_count - 1) for query in queries]
        rows = [row_of(sight, self.rule.block, query, piece.key_end) for query in queries]
        return [visible_keys(row, self.rule.bits, first) for row in rows]

    def transform(self, row):
        """Returns the positive factor that the row's scores still lack."""
        if self.scales_late:
            return self.scale[row]
        cap = self.scoring.soft_cap
        scale = self.scale[row] if cap is None else self.scale[row] * cute.arch.rcp_approx(cap)
        for column in self.columns:
            score = self.scores[row, column] * scale
            self.scores[row, column] = score if cap is None else cute_rows.tanh(score, self.wants_lse)
        return 1.0 if cap is None else cap

    def mask(self, row, visible):
        for first in range(0, len(self.columns), 8):
            word = cute.arch.shuffle_sync(visible, self.lane & 28 | first // 8) >> 2 * (self.lane & 3)
            for column in range(8):
                seen = word & 1 << column // 2 * 8 + column % 2 != 0
                self.scores[row, first + column] = choose(seen, self.scores[row, first + column], -math.inf)

    def raise_peak(self, row, scale, visible, is_first):
        """Returns whether the row's maximum moved, so that its output must decay."""
        if visible is not None:
            self.mask(row, visible[row])
        peak, moves = across(4, self.own_peak(row), cute.arch.fmax) * scale, Boolean(False)
        if not is_first:
            moves = peak > self.peak[row] + SLACK
            self.decay[row] = choose(moves, exp2(self.peak[row] - peak), 1.0)
            peak = choose(moves, peak, self.peak[row])
        self.peak[row] = peak
        return moves

    def own_peak(self, row):
        return fold([self.scores[row, column] for column in self.columns], cute.arch.fmax)

    def weigh(self, visible, is_first):
        """Returns whether either row's maximum moved."""
        scores, grew = self.scores, Boolean(False)
        for row in range(2):
            scale = self.transform(row)
            grew |= self.raise_peak(row, scale, visible, is_first)
            shift = finite_or_zero(self.peak[row])
            for column in self.columns:
                scores[row, column] = exp2(scores[row, column] * scale - shift)
            total = fold([scores[row, column] for column in self.columns], operator.add)
            self.total[row] = total if is_first else self.total[row] * self.decay[row] + total
        return grew

    def close(self, piece, head):
        for row in range(2):
            total = choose(piece.failed != 0, math.nan, across(4, self.total[row]))
            _, q_head = place_of(self.first_row + 8 * row, 0, head, self.config.group)
            self.log_sum[row], self.factor[row] = cute_rows.close_piece_row(
                self.scoring, q_head, piece.has_sinks != 0, self.peak[row], total
            )
