"""The main loop. It takes one box of x at a time, against weights in shared memory or widened into registers.

FP8 tensor cores sum with few bits, and fp32 scales change with every 128 columns. In either case, each 128 columns are
summed alone and then *promoted*: scaled and added to the total, while the other team multiplies.
"""

import functools

import cutlass
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_core.kernels.cute_parts import start_product
from fi_gemm.matmul.kernels.hopper.tiles import Worker
from fi_gemm.matmul.kernels.hopper.widen import Widen


class Multiply(Worker):
    def __init__(self, config, tiles, warp, x, w, store):
        tiling, dtype = config.tiling, x.boxes.element_type
        self.tiling, self.tiles, self.x, self.w, self.store, self.warp = tiling, tiles, x, w, store, warp
        self.lane, self.box_depth = cute.arch.lane_idx(), cute.size(x.boxes, mode=[1])
        self.widen = Widen(config, dtype, w, warp) if config.w_dtype.width < dtype.width else None
        self.promotes = dtype.width == 8 or config.w_format.startswith("fp8_")
        # Promotion leaves the tensor cores to the other team, so all else is done while this team has them.
        self.waits_ahead = self.promotes

        tall, wide = (w.boxes, x.boxes) if tiling.is_swapped else (x.boxes, w.boxes)
        self.pass_rows, columns = 64 * tiling.teams, cute.size(wide, mode=[0])
        source = warpgroup.OperandSource.RMEM if self.widen else warpgroup.OperandSource.SMEM
        self.mma = make_trivial_tiled_mma(
            dtype if self.widen else tall.element_type, wide.element_type, OperandMajorMode.K, OperandMajorMode.K,
            Float32, (tiling.teams, 1, 1), (64, columns), source,
        )  # fmt: skip
        part, passes = self.mma.get_slice((warp >> 2) * 128), range(cute.size(tall, mode=[0]) // self.pass_rows)
        self.wide = self.mma.make_fragment_B(part.partition_B(wide))
        if not self.widen:
            shape = self.pass_rows, self.box_depth, cute.size(tall, mode=[2])
            self.tall = [
                self.mma.make_fragment_A(part.partition_A(cute.local_tile(tall, shape, (p, 0, 0)))) for p in passes
            ]
        shape = self.mma.partition_shape_C((self.pass_rows, columns))
        self.totals = [cute.make_rmem_tensor(shape, Float32) for _ in passes]
        self.partial = cute.make_rmem_tensor(shape, Float32) if self.promotes else None

    @cute.jit
    def work(self, tile, done):
        terms = self.store.load_terms(tile)
        for index in cutlass.range_constexpr(len(self.totals)):
            self.totals[index].fill(0.0)
        if const_expr(self.waits_ahead):
            self.wait_for(done)
        for count in cutlass.range(self.tiles.steps, unroll=1):
            self.multiply_stage(done + count, count > 0, count + 1 < self.tiles.steps)
        if const_expr(not self.promotes):
            warpgroup.wait_group(0)
            if const_expr(self.tiling.is_persistent):
                after = done + self.tiles.steps
                self.release_x(after * self.tiles.x_stages_per_step - 1, True)
                if const_expr(self.widen is None):
                    self.w.ring.release(after - 1, self.lane == 0)
        self.store.store(self.totals, tile, terms)

    def release_x(self, step, condition):
        if self.tiling.sharers > 1:
            self.x.ring.release_to(step, self.lane & 1, (self.lane < self.tiling.sharers) & condition)
        else:
            self.x.ring.release(step, (self.lane == 0) & condition)

    def wait_for(self, step):
        self.w.ring.wait_full(step)
        self.x.ring.wait_full(step * self.tiles.x_stages_per_step)

    def multiply_stage(self, step, has_earlier, has_later):
        """One stage of weights. Without promotion, a product is still running when this returns."""
        boxes = self.tiles.step_depth // self.box_depth
        if not self.waits_ahead:
            self.w.ring.wait_full(step)
        fragments = self.widen and self.widen.fragments(step, self.tiles.step_depth)
        for index in range(boxes):
            x_stage, x_box = divmod(index, self.tiling.x_boxes)
            x_step, column = step * self.tiles.x_stages_per_step + x_stage, index * self.box_depth
            fragment = fragments and next(fragments)
            if x_box == 0 and (index or not self.waits_ahead):
                self.x.ring.wait_full(x_step)
            tall, wide = self.w.box(step, index), self.x.box(x_step, x_box)
            tall, wide = (tall, wide) if self.tiling.is_swapped else (wide, tall)
            is_promoted = self.promotes and (column + self.box_depth) % 128 == 0
            for which, total in enumerate(self.totals):
                scales = is_promoted and self.load_scales(which, step, column // 128, x_step, x_box)
                a = fragment if self.widen else self.tall[which][None, None, None, tall]
                sums, continues = (self.partial, column % 128 > 0) if self.promotes else (total, True)
                start_product(self.mma, sums, a, self.wide[None, None, None, wide], continues)
                is_last = which == len(self.totals) - 1
                if self.waits_ahead and is_last and index == boxes - 1:
                    self.wait_for(step + Int32(has_later))
                if is_promoted or is_last:
                    warpgroup.wait_group(0 if is_promoted else len(self.totals))
                if is_last:
                    self.release(step, x_step, index, boxes, is_promoted, has_earlier)
                if is_promoted:
                    self.promote(total, *scales)

    def release(self, step, x_step, index, boxes, is_idle, has_earlier):
        """Hand back the stages that the products which have now ended were the last to read."""
        x_boxes, is_leader = self.tiling.x_boxes, self.lane == 0
        follows_idle = self.promotes and index * self.box_depth % 128 == 0
        if index % x_boxes == 0 and not follows_idle:
            self.release_x(x_step - 1, index > 0 or has_earlier)
        if is_idle and (index + 1) % x_boxes == 0:
            self.release_x(x_step, True)
        if self.widen or self.promotes:
            if index == boxes - 1:
                self.w.ring.release(step, is_leader)
        elif index == 0:
            self.w.ring.release(step - 1, is_leader & has_earlier)

    def load_scales(self, which, step, w_word, x_step, x_word):
        """The scales of the thread's two rows, and of its columns in order. A short list repeats."""

        def read(buffer, step, word, rows):
            if buffer.scales is None:
                return [1.0]
            return [buffer.scales[row, word, buffer.ring.stage(step)].bitcast(Float32) for row in rows]

        rows = [which * self.pass_rows + 16 * self.warp + 8 * half + (self.lane >> 2) for half in (0, 1)]
        if self.tiling.is_swapped:
            columns = [j + 2 * (self.lane & 3) + e for j in range(0, self.tiling.tokens, 8) for e in (0, 1)]
            return read(self.w, step, w_word, rows), read(self.x, x_step, x_word, columns)
        # The tile has one block of weights, or one of gates and one of their values.
        w_scales = read(self.w, step, w_word, (0, 8) if self.tiles.is_gated else (0,))
        return read(self.x, x_step, x_word, rows), [scale for scale in w_scales for _ in (0, 1)]

    def promote(self, total, row_scales, column_scales):
        scale = functools.cache(lambda row, column: row_scales[row] * column_scales[column])
        for index in range(cute.size(total)):
            row, column = index >> 1 & 1, index // 4 * 2 + index % 2
            total[index] += self.partial[index] * scale(row % len(row_scales), column % len(column_scales))
