"""Hopper's product kernel. Two to four warps `load`, and one or two warpgroups `multiply` and `store`.

wgmma takes 64 rows of one operand against any multiple of 8 rows of the other. A *swapped* kernel gives the 64 to the
weights, so that it needs no more than 8 tokens and can widen weights in registers (`widen`).

A *persistent* block works through many tiles, and may share each tile of x, or else of the weights, with the other
block of its cluster. Otherwise a cluster has one tile and splits K.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, const_expr, cute
from cutlass.experimental.cuda.tensor_map import TensorMap
from cutlass.experimental.primitives import prefetch_tensormap
from cutlass.memory import SmemAllocator

from fi_core.kernels.cute_parts import ROW_BYTES, allocate_tiles, in_units, make_ring, meet_cluster, row_map
from fi_gemm.matmul.kernels.hopper.finish import Finish, Terms
from fi_gemm.matmul.kernels.hopper.load import GatherRows, LoadRows, LoadWeights, rows_map
from fi_gemm.matmul.kernels.hopper.multiply import Multiply
from fi_gemm.matmul.kernels.hopper.order import RowOrder
from fi_gemm.matmul.kernels.hopper.store import PARCEL, SendParcels, SumParts
from fi_gemm.matmul.kernels.hopper.tiles import Tickets, Tiles
from fi_gemm.matmul.kernels.tiling import Tiling

_LOADER_REGISTERS = 40


class Buffer(NamedTuple):
    """One operand's stages. A box is 128 bytes of each of the tile's rows."""

    boxes: Any  # (rows, columns, boxes of all stages)
    scales: Any  # (rows, words, stages): a word is one fp32 scale, or four of a byte each
    ring: Any

    @property
    def stage_boxes(self):
        return cute.size(self.boxes, mode=[2]) // self.ring.barriers.shape[0]

    def box(self, step, index):
        return self.ring.stage(step) * self.stage_boxes + index


def initialise(descriptors, rings):
    for descriptor in descriptors:
        prefetch_tensormap(descriptor.get_ptr())
    for ring, producers, consumers in rings:
        ring.initialise(producers, consumers)
    cute.arch.mbarrier_init_fence()


class Product:
    def __init__(
        self, x_format, w_format, w_layout, w_order, activation, pairing, is_blocked, starts_early, is_out_wide,
        **tiling,
    ):  # fmt: skip
        """`pairing` is empty unless the activation is gated. A wide output has 16-bit values in whole 16 bytes."""
        self.x_format, self.w_format, self.w_layout, self.w_order = x_format, w_format, w_layout, w_order
        self.activation, self.pairing, self.is_blocked = activation, pairing, is_blocked
        self.starts_early, self.is_out_wide, self.tiling = starts_early, is_out_wide, Tiling(**tiling)
        self.warps = 4 * self.tiling.teams  # that multiply
        self.copiers = 1 + (self.tiling.tokens >= 64) + (self.tiling.tokens > 128)  # warps that may gather x
        self.block_size = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}.get(w_format, 128)
        self.byte_holds = 2 if w_format.endswith("fp4") else 1

    @cute.jit
    def __call__(
        self, clusters: Int32, cluster_size: Int32, grid_z: Int32, x, w, out, x_scales, w_scales, x_factor, w_factor,
        bias, alpha, beta, limit, gate_factor, out_factor, tile_list, row_ids, stream,
    ):  # fmt: skip
        tiling, loaders = self.tiling, 2 if const_expr(row_ids is None) else 1 + self.copiers
        out_map = w_map = RowOrder(self, w.shape, out.shape[-1]).descriptor(w)
        if const_expr(tiling.is_persistent):
            out_map, loaders = row_map(out, in_units(out)[-1], PARCEL, ROW_BYTES >> bool(self.pairing)), 4
        maps = rows_map(self, x) if const_expr(row_ids is None) else w_map, w_map, out_map
        terms = Terms(x_factor, w_factor, bias, alpha, beta, limit, gate_factor, out_factor)
        self.kernel(*maps, x, w, out, x_scales, w_scales, terms, tile_list, row_ids).launch(
            grid=(clusters * cluster_size, 1, 1),
            block=(32 * (self.warps + loaders), 1, 1),
            cluster=(cluster_size, 1, 1),
            min_blocks_per_mp=tiling.residents,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )

    def allocate(self, x_dtype, w_dtype, has_x_scales, has_w_scales, is_listed):
        tiling, allocator = self.tiling, SmemAllocator()

        def boxes(dtype, rows, count):
            return allocate_tiles(allocator, dtype, rows, 8 * ROW_BYTES // dtype.width, count)

        def scales(*shape):
            return allocator.allocate_tensor(Int32, cute.make_layout(shape), 16)

        w_boxes = boxes(w_dtype, tiling.features, tiling.w_stages * tiling.w_boxes)
        x_boxes = boxes(x_dtype, tiling.tokens, tiling.x_stages * tiling.x_boxes)
        staging = boxes(cutlass.Uint8, PARCEL, tiling.teams * tiling.parcels) if tiling.is_persistent else None
        w_words = tiling.w_boxes * self.byte_holds * max(32 // self.block_size, 1)
        w_rows = tiling.features if tiling.is_swapped else 16  # the first gate and value stand for all
        w_scales = scales(w_rows, w_words, tiling.w_stages) if has_w_scales else None
        x_scales = scales(tiling.tokens, tiling.x_boxes, tiling.x_stages) if has_x_scales else None
        x = Buffer(x_boxes, x_scales, make_ring(allocator, tiling.x_stages))
        w = Buffer(w_boxes, w_scales, make_ring(allocator, tiling.w_stages))
        tickets = Tickets(allocator, tiling) if is_listed and tiling.is_persistent else None
        return x, w, staging, make_ring(allocator, 1), tickets

    @cute.kernel
    def kernel(
        self,
        x_map: cutlass.GridConstant[TensorMap],
        w_map: cutlass.GridConstant[TensorMap],
        out_map: cutlass.GridConstant[TensorMap],
        x, w, out, x_scales, w_scales, terms, tile_list, row_ids,
    ):  # fmt: skip
        tiling, warp = self.tiling, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        is_gathered, kinds = row_ids is not None, (x.element_type, w.element_type)
        present = (tensor is not None for tensor in (x_scales, w_scales, tile_list))
        x_buffer, w_buffer, staging, inbox, tickets = self.allocate(*kinds, *present)
        x_loaders = self.copiers if is_gathered else 1
        rings = [(x_buffer.ring, x_loaders, self.warps * tiling.x_sharers), (inbox, 1, 1)]
        rings += [(w_buffer.ring, 1, self.warps * tiling.w_sharers)]
        rings += [(tickets.ring, 1, (self.warps + 1 + x_loaders) * tiling.sharers)] if const_expr(tickets) else []
        if cute.arch.thread_idx()[0] == 0:
            initialise((w_map, x_map, out_map), rings)
        cute.arch.sync_threads()
        if const_expr(tiling.sharers > 1):
            meet_cluster()

        tiles = Tiles(self, x, w, out, tile_list, tickets)
        if warp >= self.warps:
            if const_expr(tiling.is_persistent):
                cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
            if warp == self.warps:
                LoadWeights(self, tiles, w_buffer, w_map, w, w_scales).run(not self.starts_early)
            elif const_expr(is_gathered):
                if warp <= self.warps + self.copiers:
                    GatherRows(self, tiles, x_buffer, x, x_scales, row_ids, warp - self.warps - 1).run()
            elif warp == self.warps + 1:
                LoadRows(self, tiles, x_buffer, x_map, x, x_scales).run()
            cute.arch.inline_ptx("cp.async.wait_all;")
        else:
            if const_expr(tiling.is_persistent):
                cute.arch.setmaxregister_increase(self.team_registers())
            finish = Finish(self, tiles, terms)
            if const_expr(tiling.is_persistent):
                store = SendParcels(self, finish, warp, out, out_map, staging)
            else:
                store = SumParts(self, finish, warp, out, w_buffer.boxes, inbox)
            Multiply(self, tiles, warp, x_buffer, w_buffer, store, is_gathered).run()
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        if const_expr(tiling.sharers > 1):
            meet_cluster()  # the other block may still signal this one

    def team_registers(self):
        groups = self.tiling.teams + 1
        at_launch = min(512 // self.tiling.residents // groups // 8 * 8, 232)
        return min((at_launch * groups - _LOADER_REGISTERS) // self.tiling.teams // 8 * 8, 232)
