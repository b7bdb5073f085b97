"""The warpgroup that runs ahead of the state: it finds each chunk's factors, scores and inverse."""

import cutlass
from cutlass import Float16, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_attention.delta_prefill.kernels.hopper.invert import BLOCKS, block_at, invert, pack
from fi_attention.delta_prefill.kernels.hopper.shared import (
    CHUNK,
    DECAY,
    GATE_BYTES,
    KEY_FACTOR,
    KEY_NORM,
    LOG_DECAY,
    QUERY_FACTOR,
    QUERY_NORM,
    SIZE,
    STATE_FACTOR,
    WEIGHT,
    start_of,
)
from fi_attention.delta_prefill.kernels.records import LOG_UNIT, Gates
from fi_attention.gqa.kernels.cute_rows import choose, exp2
from fi_core.kernels.cute_parts import (
    ROW_BYTES,
    arrive,
    chunk_of,
    computed_here,
    load_shared,
    pick,
    start_product,
    store_matrices,
    unpack,
)


class Solver:
    def __init__(self, shared, warp, scale, normalize):
        self.shared, self.warp, self.scale, self.normalize = shared, warp, scale, normalize
        self.dtype, self.has_output, self.lane = shared.k.element_type, shared.q is not None, cute.arch.lane_idx()
        modes, source = (OperandMajorMode.K, OperandMajorMode.K), warpgroup.OperandSource.SMEM
        self.mma = make_trivial_tiled_mma(self.dtype, self.dtype, *modes, Float32, (1, 1, 1), (CHUNK, CHUNK), source)

    @cute.jit
    def run(self, tokens, steps):
        for step in cutlass.range(steps, unroll=1):
            self.solve(step, tokens - CHUNK * step)

    def solve(self, step, tokens):
        shared, stage = self.shared, self.shared.ring.stage(step)
        shared.ring.wait_full(step)
        overlaps = self.start_products(shared.k, stage)
        scores = self.start_products(shared.q, stage) if self.has_output else None
        self.write_factors(stage, tokens)
        self.meet()
        warpgroup.wait_group(0)
        self.weigh(stage, overlaps, scores)
        invert(shared.lower.iterator, start_of(shared.inverse, stage), self.warp, self.meet)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        arrive(shared.solved.full(step), self.lane == 0)

    def meet(self):
        cute.arch.barrier(barrier_id=1, number_of_threads=128)

    def start_products(self, rows, stage):
        """Of each row with each key."""
        part, sums = self.mma.get_slice(0), cute.make_rmem_tensor(self.mma.partition_shape_C((CHUNK, CHUNK)), Float32)
        left = self.mma.make_fragment_A(part.partition_A(rows))[None, None, None, stage]
        keys = self.mma.make_fragment_B(part.partition_B(self.shared.k))[None, None, None, stage]
        start_product(self.mma, sums, left, keys, False)
        return sums

    def inverse_norm(self, tiles, stage, token, half):
        """Two lanes, 16 apart, sum one `half` of the row each."""
        if not self.normalize:
            return Float32(1.0)
        totals = [Float32(0.0)] * 2
        for chunk in range(SIZE // 16):
            for word in load_shared(chunk_of(start_of(tiles, stage), token, chunk) + half * CHUNK * ROW_BYTES):
                totals = [total + x * x for total, x in zip(totals, unpack(self.dtype, word), strict=True)]
        total = totals[0] + totals[1]
        return cute.math.rsqrt(total + cute.arch.shuffle_sync_bfly(total, 16) + 1e-6, fastmath=True)

    def write_factors(self, stage, tokens):
        """Those past the last of `tokens` have rows of zeros, and take its decay."""
        shared, lane = self.shared, computed_here(self.lane)
        token = 16 * self.warp + (lane & 15)
        words = load_shared(Int32(start_of(shared.gates, stage).toint()) + GATE_BYTES * cutlass.min(token, tokens - 1))
        gates = Gates(*(word.bitcast(Float32) for word in words))
        key_norm = self.inverse_norm(shared.k, stage, token, lane >> 4)
        weight = choose(token < tokens, key_norm * gates.strength, 0.0)
        factors = {KEY_FACTOR: -gates.decay * key_norm, STATE_FACTOR: gates.to_end * weight, WEIGHT: weight}
        factors |= {DECAY: gates.decay, LOG_DECAY: gates.log_decay, KEY_NORM: key_norm}
        if self.has_output:
            query_norm = self.inverse_norm(shared.q, stage, token, lane >> 4) * self.scale
            factors |= {QUERY_FACTOR: gates.decay * query_norm, QUERY_NORM: query_norm}
        for kind, value in factors.items():
            shared.factors.write(kind, stage, token, value)

    def weigh(self, stage, overlaps, scores):
        """Stores both, each product times how much of its column's residual reaches its row."""
        shared, lane = self.shared, computed_here(self.lane)
        row = 16 * self.warp + (lane >> 2)

        def of_rows(kind):
            pair = [shared.factors.read(kind, stage, row + 8 * index) for index in range(2)]
            return [pair[index // 2 % 2] for index in range(8)]

        targets = [(overlaps, [-norm for norm in of_rows(KEY_NORM)], shared.lower.iterator, Float16)]
        if self.has_output:
            targets.append((scores, of_rows(QUERY_NORM), start_of(shared.scores, stage), self.dtype))
        row_logs, lead = of_rows(LOG_DECAY), row - 2 * (lane & 3)
        for block in range(BLOCKS):
            logs, weights = (shared.factors.of_block(kind, stage, block) for kind in (LOG_DECAY, WEIGHT))
            reaches = []
            for index in range(8):
                is_seen = lead >= 16 * block + 8 * (index // 4 - index // 2 % 2) + index % 2
                gap = pick(is_seen, row_logs[index].bitcast(Int32) - logs[index].bitcast(Int32), -(2**31))
                reaches.append(exp2(Float32(gap) * (1 / LOG_UNIT)) * weights[index])
            for sums, norms, tile, dtype in targets:
                weighed = [sums[8 * block + index] * norms[index] * reaches[index] for index in range(8)]
                store_matrices(block_at(tile, self.warp, block), pack(dtype, weighed))
