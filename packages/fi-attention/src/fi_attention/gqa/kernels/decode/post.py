"""Hands rows of partial results from one block to another through global memory, with no fence.

Each 16 bytes, which arrive whole, hold two values and the process's stamp: 64 random bits that the reader wipes again.
So a reader can tell from a single load whether it has them, and the memory needs no clearing.
"""

import cutlass
from cutlass import Boolean, Float32, Int64, cute

_SEND = "mov.b64 pair, {{$r1}, {$r2}}; mov.b128 word, {pair, {$r3}}; st.relaxed.gpu.global.b128 [{$r0}], word;"
_RECEIVE = "ld.relaxed.gpu.global.b128 word, [{$r0}]; mov.b128 {pair, {$w2}}, word; mov.b64 {{$w0}, {$w1}}, pair;"


def _run(instructions, **operands):
    return cute.arch.inline_ptx("{ .reg .b64 pair; .reg .b128 word; " + instructions + " }", **operands)


class Post:
    """A row has `columns` values for each lane, and then its log-sum-exp. Rows are named by their address."""

    def __init__(self, stamp, columns):
        self.stamp, self.pairs, self.lane = stamp, range(columns // 2), cute.arch.lane_idx()

    def pair_at(self, row, pair):
        return row + 16 * (32 * pair + self.lane)

    def log_sum_at(self, row):
        return row + 16 * 32 * len(self.pairs)

    def send(self, row, values, log_sum):
        for pair in self.pairs:
            _run(_SEND, read_only_args=[self.pair_at(row, pair), values[2 * pair], values[2 * pair + 1], self.stamp])
        _run(_SEND, read_only_args=[self.log_sum_at(row), log_sum, log_sum, self.stamp])

    def look(self, address):
        low, high, stamp = _run(_RECEIVE, write_only_types=[Float32, Float32, Int64], read_only_args=[address])
        return low, high, stamp == self.stamp

    def look_at_all(self, row_of, own_row, values):
        log_sum, _, arrived = self.look(self.log_sum_at(own_row))
        for index in range(values.shape[1]):
            row = row_of(index)
            for pair in self.pairs:
                values[2 * pair, index], values[2 * pair + 1, index], is_there = self.look(self.pair_at(row, pair))
                arrived &= is_there
        return log_sum, cute.arch.vote_all_sync(arrived)

    @cute.jit
    def receive(self, row_of: cutlass.Constexpr, own_row, values):
        """Wait for the row of each part of `values`. Returns the log-sum-exp of the lane's `own_row` among them."""
        log_sum, arrived = Float32(0.0), Boolean(False)
        while ~arrived:
            log_sum, arrived = self.look_at_all(row_of, own_row, values)
        return log_sum

    def wipe(self, row):
        for address in (*(self.pair_at(row, pair) for pair in self.pairs), self.log_sum_at(row)):
            cute.arch.inline_ptx("st.global.b64 [{$r0} + 8], {$r1};", read_only_args=[address, ~self.stamp])
