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
    """A parcel, named by its address, holds two values of a row for each lane, and then the row's log-sum-exp."""

    def __init__(self, stamp):
        self.stamp, self.own, self.last = stamp, 16 * cute.arch.lane_idx(), 16 * 32

    @cute.jit
    def send(self, parcel, values, log_sum):
        _run(_SEND, read_only_args=[parcel + self.own, values[0], values[1], self.stamp])
        if self.own == 0:  # a second copy could land after the wipe
            _run(_SEND, read_only_args=[parcel + self.last, log_sum, log_sum, self.stamp])

    def look(self, address):
        low, high, stamp = _run(_RECEIVE, write_only_types=[Float32, Float32, Int64], read_only_args=[address])
        return low, high, stamp == self.stamp

    def look_at_all(self, parcel_of, own_parcel, values):
        log_sum, _, arrived = self.look(own_parcel + self.last)
        for index in range(values.shape[1]):
            values[0, index], values[1, index], is_there = self.look(parcel_of(index) + self.own)
            arrived &= is_there
        return log_sum, cute.arch.vote_all_sync(arrived)

    @cute.jit
    def receive(self, parcel_of: cutlass.Constexpr, own_parcel, values):
        """Wait for a parcel for each part of `values`. Returns the log-sum-exp in `own_parcel`, one of them."""
        log_sum, arrived = Float32(0.0), Boolean(False)
        while ~arrived:
            log_sum, arrived = self.look_at_all(parcel_of, own_parcel, values)
        self.wipe(own_parcel + self.last)
        for index in cutlass.range_constexpr(values.shape[1]):
            self.wipe(parcel_of(index) + self.own)
        return log_sum

    def wipe(self, address):
        cute.arch.inline_ptx("st.global.b64 [{$r0} + 8], {$r1};", read_only_args=[address, ~self.stamp])
