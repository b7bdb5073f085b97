"""Hopper's prefill kernel: persistent blocks that take the planner's pieces in turn, or find one each (`direct`).

One warpgroup loads (`feed`, `load`, `copy`); up to three multiply and store, 64 query rows each (`compute`,
`output`). They share the buffers and rings that are laid out here.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap
from cutlass.experimental.primitives import prefetch_tensormap
from cutlass.memory import SmemAllocator

from fi_attention.gqa.kernels.cute_rows import product_dtype
from fi_attention.gqa.kernels.hopper.compute import Compute
from fi_attention.gqa.kernels.hopper.copy import TileCopy, box_rows, copying_warps
from fi_attention.gqa.kernels.hopper.direct import Direct
from fi_attention.gqa.kernels.hopper.feed import Feed
from fi_attention.gqa.kernels.hopper.load import QueryFeed
from fi_attention.gqa.kernels.hopper.mailbox import make_mailbox
from fi_attention.gqa.kernels.hopper.output import Output
from fi_attention.gqa.kernels.work import Keys, Rule, Scoring
from fi_core.kernels.cute_parts import ROW_BYTES, allocate_tiles, in_units, make_ring, row_map, tensor_map


class Shared(NamedTuple):
    q: Any
    k: Any
    v: Any
    staging: Any
    mail: Any
    q_ring: Any
    k_ring: Any
    v_ring: Any


class PrefillAttention:
    def __init__(self, group, fanout, alignment, stages_output, rows, keys, q_stages, kv_stages, loader_registers):
        self.group, self.fanout, self.alignment, self.rows, self.keys = group, fanout, alignment, rows, keys
        self.q_stages, self.kv_stages, self.stages_output = q_stages, kv_stages, stages_output
        self.loader_registers = loader_registers
        self.teams = rows // 64  # the warpgroups that multiply
        # The partial result of a tall tile takes as long to store and merge as a tile of keys to multiply.
        self.requests_per_lane = 1
        self.least_tiles = self.teams  # of a part of a split
        at_launch = 512 // (self.teams + 1) // 8 * 8  # registers of each thread, which the warpgroups then trade
        self.team_registers = (at_launch * (self.teams + 1) - loader_registers) // self.teams

    @cute.jit
    def __call__(
        self, blocks: Int32, grid_y: Int32, grid_z: Int32, q, k, v, kv_indptr, page_ids, last_page_len, kv_lens,
        q_offsets, kv_offsets, mask_bits, mask_indptr, sinks, device_scale, device_out_scale, out, lse, partials,
        errors: Int64, scale: Float32, out_scale: Float32, soft_cap, block: Int32, window: Int32, requests: Int32,
        q_indptr, plan, section: Int32, stream,
    ):  # fmt: skip
        q_box = [8 * ROW_BYTES // q.element_type.width, self.group, self.rows // self.group]
        q_map = k_map = v_map = out_map = tensor_map(q, q.shape[::-1], in_units(q)[::-1], q_box)
        if cutlass.const_expr(box_rows(k, self.keys) > 1):
            k_map, v_map = (row_map(x, in_units(x)[-2], box_rows(x, self.keys)) for x in (k, v))
        if cutlass.const_expr(self.stages_output):
            out_box = [ROW_BYTES // 2, self.group, 16 // self.group]
            out_map = tensor_map(out, out.shape[::-1], in_units(out)[::-1], out_box)
        keys = Keys(k, kv_indptr, page_ids, last_page_len, kv_lens, errors)
        rule = Rule(block, window, q_offsets, kv_offsets, mask_bits, mask_indptr)
        scoring = Scoring(scale, out_scale, soft_cap, sinks, device_scale, device_out_scale)
        maps = q_map, k_map, v_map, out_map
        self.kernel(*maps, q, q_indptr, keys, v, rule, scoring, out, lse, plan, partials, requests, section).launch(
            grid=(blocks, 1, 1), block=(128 + 128 * self.teams, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True
        )

    def allocate(self, dtype, qk_size, v_size):
        allocator = SmemAllocator()
        tiles = partial(allocate_tiles, allocator, dtype)
        return Shared(
            q=tiles(self.rows, qk_size, self.q_stages),
            k=tiles(self.keys, qk_size, self.kv_stages),
            v=tiles(self.keys, v_size, self.kv_stages),
            staging=tiles(self.rows, v_size, 1) if self.stages_output else None,
            mail=make_mailbox(allocator),
            q_ring=make_ring(allocator, self.q_stages),
            k_ring=make_ring(allocator, self.kv_stages),
            v_ring=make_ring(allocator, self.kv_stages),
        )

    @cute.kernel
    def kernel(
        self,
        q_map: cutlass.GridConstant[TensorMap],
        k_map: cutlass.GridConstant[TensorMap],
        v_map: cutlass.GridConstant[TensorMap],
        out_map: cutlass.GridConstant[TensorMap],
        q, q_indptr, keys, v, rule, scoring, out, lse, plan, partials, requests: Int32, section: Int32,
    ):  # fmt: skip
        """A `section` of 0 says that no planner has run."""
        k, heads, is_direct = keys.k, q.shape[1] // self.group, section == 0
        warp, copiers = cute.arch.make_warp_uniform(cute.arch.warp_idx()), copying_warps(k, self.keys)
        shared = self.allocate(product_dtype(k), k.shape[-1], v.shape[-1])
        if cute.arch.thread_idx()[0] == 0:
            initialise(shared, copiers, 4 * self.teams, (q_map, k_map, v_map, out_map))
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        head = Int32(0)
        if is_direct & (warp == 0):
            direct = Direct(self, q, q_indptr, keys, rule, requests)
            head = direct.write_piece(shared.mail.slot(0), plan, heads, partials.shape[0])

        if warp < 4:
            if cutlass.const_expr(self.teams > 1):
                cute.arch.setmaxregister_decrease(self.loader_registers)
            # Even warps copy keys, and odd ones values.
            if warp == 0:
                leader_k = TileCopy(self, shared, k, k_map, shared.k, shared.k_ring, keys, 0)
                QueryFeed(self, shared, leader_k, q_map, q.element_type).lead(plan, heads, section, is_direct, head)
            elif (warp & 1 == 1) & (warp < 2 * copiers):
                copy_v = TileCopy(self, shared, v, v_map, shared.v, shared.v_ring, keys, warp >> 1)
                Feed(shared.mail, copy_v).follow()
            elif cutlass.const_expr(copiers == 2):
                copy_k = TileCopy(self, shared, k, k_map, shared.k, shared.k_ring, keys, 1)
                Feed(shared.mail, copy_k).follow()
            cute.arch.inline_ptx("cp.async.wait_all;")
        else:
            if cutlass.const_expr(self.teams > 1):
                cute.arch.setmaxregister_increase(self.team_registers)
            output = Output(self.group, warp - 4, shared.staging, out_map, out, lse, partials)
            Compute(self, shared, warp - 4, output, q.element_type, rule, scoring, gathered=copiers > 1).run()
            output.wait()


def initialise(shared, copiers, computers, descriptors):
    for descriptor in descriptors:
        prefetch_tensormap(descriptor.get_ptr())
    for ring, producers in (
        (shared.mail.ring, 1),
        (shared.q_ring, 1),
        (shared.k_ring, copiers),
        (shared.v_ring, copiers),
    ):
        ring.initialise(producers, computers)
    cute.arch.mbarrier_init_fence()
