"""Hopper's decoding kernel, for requests whose queries fit one small tile: one launch, at the speed of memory.

The keys of the whole batch lie on one line, in steps. For each KV head, every block takes an equal share of that line,
and each of its warps an equal share of that. A warp finds its share from the lengths, and reads it without meeting any
other (`stream`). Requests that cross a share's border are put together at the end (`combine`).
"""

import functools

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from fi_attention.gqa.kernels.cute_keys import find_request
from fi_attention.gqa.kernels.decode.combine import WARPS, Combine, Share
from fi_attention.gqa.kernels.decode.stream import Stream
from fi_attention.gqa.kernels.work import Keys, Rule, Scoring
from fi_core.kernels.cute_parts import ceil_div, count_lanes, pick, running_sum

LEAST_KEYS = 128  # of a block: a smaller share is read sooner than its partial result is merged


class DecodeAttention:
    def __init__(self, group, rows, step):
        self.group, self.rows, self.step = group, rows, step

    @cute.jit
    def __call__(
        self, heads: Int32, blocks: Int32, grid_z: Int32, q, k, v, kv_indptr, page_ids, last_page_len, kv_lens,
        q_offsets, kv_offsets, mask_bits, mask_indptr, sinks, device_scale, device_out_scale, out, lse, partials,
        errors: Int64, scale: Float32, out_scale: Float32, soft_cap, block: Int32, window: Int32, requests: Int32,
        stamp: Int64, stream,
    ):  # fmt: skip
        keys = Keys(k, kv_indptr, page_ids, last_page_len, kv_lens, errors)
        rule = Rule(block, window, q_offsets, kv_offsets, mask_bits, mask_indptr)
        scoring = Scoring(scale, out_scale, soft_cap, sinks, device_scale, device_out_scale)
        self.kernel(q, keys, v, rule, scoring, out, lse, partials, stamp, requests, q.shape[0] // requests).launch(
            grid=(heads, blocks, 1), block=(32 * WARPS, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, q, keys, v, rule, scoring, out, lse, partials, stamp: Int64, requests: Int32, q_len: Int32):
        allocator = SmemAllocator()
        starts = allocator.allocate_tensor(Int32, cute.make_layout((33, WARPS)), 4)
        combine = Combine(self, allocator, out, lse, partials, stamp, q_len)
        stream = Stream(self, q, keys, v, rule, scoring, q_len, lse is not None)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        self.run(stream, combine, starts, functools.partial(self.measure, keys, rule, q_len), requests)

    def measure(self, keys, rule, q_len, request):
        """The request and its steps. One that sees no key takes a step too, so that some warp writes its zeros."""
        found = find_request(keys, rule, request, q_len)
        return found, cutlass.max(ceil_div(found.end - found.floor, self.step), 1)

    @cute.jit
    def run(self, stream: cutlass.Constexpr, combine: cutlass.Constexpr, starts, measure: cutlass.Constexpr, requests):
        share, request, position = self.find_share(starts, measure, requests)
        share = Share(*map(cute.arch.make_warp_uniform, share))
        attend, finish, step = stream.attend, combine.finish_piece, self.step
        while (position < share.end) & (share.begin < share.end):
            found, steps = measure(request)
            stop, floor = position + steps, found.floor
            if stop > share.begin:
                key_first = floor + cutlass.max(share.begin - position, 0) * step
                key_end = cutlass.min(floor + (cutlass.min(share.end, stop) - position) * step, found.end)
                result = attend(request, found, key_first, key_end, key_first == floor)
                finish(result, share, request, position, stop)
            request, position = request + 1, stop
        cute.arch.sync_threads()
        combine.merge_all(share)

    @cute.jit
    def find_share(self, starts, measure: cutlass.Constexpr, requests):
        """This warp's share, and a request that starts at or shortly before it, with its place on the line."""
        lane, warp = cute.arch.lane_idx(), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        per_thread, is_small = ceil_div(requests, 32 * WARPS), requests <= 32
        # A small batch fits each warp, which spares them meeting.
        first, steps = lane if is_small else (32 * warp + lane) * per_thread, Int32(0)
        for request in cutlass.range(first, cutlass.min(first + per_thread, requests), unroll=1):
            steps += measure(request)[-1]
        ends = running_sum(steps)
        start, warp_steps, warp_ends = ends - steps, steps, ends
        if ~is_small:
            starts[lane, warp] = start
            if lane == 31:
                starts[32, warp] = ends
            cute.arch.sync_threads()
            warp_steps = starts[32, lane] if lane < WARPS else Int32(0)
            warp_ends = running_sum(warp_steps)
        share, owner = self.divide(cute.arch.shuffle_sync(warp_ends, 31), requests, warp), Int32(0)
        if ~is_small:
            owner = cutlass.min(count_lanes(warp_ends <= share.begin), WARPS - 1)
            start = cute.arch.shuffle_sync(warp_ends - warp_steps, owner) + starts[lane, owner]
        owner_lane = count_lanes(start <= share.begin) - 1
        return share, (32 * owner + owner_lane) * per_thread, cute.arch.shuffle_sync(start, owner_lane)

    def divide(self, line, requests, warp):
        mean = ceil_div(line, requests)
        least = pick(mean <= 2 * WARPS, mean, LEAST_KEYS // self.step)  # short requests stay whole
        block_size = cutlass.max(ceil_div(line, cute.arch.grid_dim()[1]), least)
        block_begin, size = cute.arch.block_idx()[1] * block_size, ceil_div(block_size, WARPS)
        block_end, begin = cutlass.min(block_begin + block_size, line), block_begin + warp * size
        return Share(begin, cutlass.min(begin + size, block_end), size, block_begin, block_end, block_size)
