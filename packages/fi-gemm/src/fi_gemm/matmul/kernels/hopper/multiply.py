"""The main loop. It takes one box of x at a time, against weights in shared memory or widened into registers.

FP8 tensor cores sum with few bits, and fp32 scales change with every 128 columns. In either case, each 128 columns are
summed alone and then *promoted*: scaled and added to the total, while the other team multiplies.
"""

import functools
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_core.kernels.cute_parts import start_product
from fi_gemm.matmul.kernels.hopper.tiles import Worker
from fi_gemm.matmul.kernels.hopper.widen import Widen
from fi_gemm.matmul.kernels.tiling import WIDEST


class Shape(NamedTuple):
    """The products for a tile of up to `tokens`. Each pass has its rows of the tall operand, and its totals."""

    tokens: int
    mma: Any
    tall: list
    wide: Any
    totals: list
    partial: Any
    rest: Any = None  # the shape of the tokens past the widest product's

    @property
    def all_totals(self):
        return self.totals + (self.rest.totals if self.rest else [])


class Multiply(Worker):
    def __init__(self, config, tiles, warp, x, w, store, is_gathered):
        tiling, dtype = config.tiling, x.boxes.element_type
        self.tiling, self.tiles, self.x, self.w, self.store, self.warp = tiling, tiles, x, w, store, warp
        self.lane, self.box_depth, self.is_gathered = cute.arch.lane_idx(), cute.size(x.boxes, mode=[1]), is_gathered
        self.widen = Widen(config, dtype, w, warp) if w.boxes.element_type.width < dtype.width else None
        self.promotes = dtype.width == 8 or config.w_format.startswith("fp8_")
        assert tiles.x_stages_per_step == 1 or not self.promotes  # the last step waits again for a stage that it holds

        self.pass_rows = 64 * tiling.teams
        step = tiling.least_tokens(self.widen is not None)
        self.shapes = [self.make_shape(tokens) for tokens in (*range(step, tiling.tokens, step), tiling.tokens)]

    def make_shape(self, tokens, first=0):
        if tokens > WIDEST:
            return self.make_shape(WIDEST)._replace(tokens=tokens, rest=self.make_shape(tokens - WIDEST, WIDEST))
        tiling, x, w = self.tiling, self.x.boxes, self.w.boxes
        tall, wide, columns = (w, x, tokens) if tiling.is_swapped else (x, w, tiling.features)
        source = warpgroup.OperandSource.RMEM if self.widen else warpgroup.OperandSource.SMEM
        mma = make_trivial_tiled_mma(
            (x if self.widen else tall).element_type, wide.element_type, OperandMajorMode.K, OperandMajorMode.K,
            Float32, (tiling.teams, 1, 1), (64, columns), source,
        )  # fmt: skip
        part = mma.get_slice((self.warp >> 2) * 128)

        def rows_of(boxes, count, index):
            height, depth = cute.size(boxes, mode=[0]), self.box_depth
            layout = cute.make_layout((count, depth, cute.size(boxes, mode=[2])), stride=(depth, 1, height * depth))
            return cute.make_tensor(boxes.iterator + index * count * depth, layout)

        def sums():
            return cute.make_rmem_tensor(mma.partition_shape_C((self.pass_rows, columns)), Float32)

        passes = range((tiling.features if tiling.is_swapped else tokens) // self.pass_rows)
        tall = [self.widen or mma.make_fragment_A(part.partition_A(rows_of(tall, self.pass_rows, i))) for i in passes]
        wide = mma.make_fragment_B(part.partition_B(rows_of(wide, columns, first // columns)))
        return Shape(tokens, mma, tall, wide, [sums() for _ in passes], sums())

    @cute.jit
    def work(self, tile, done, shape: cutlass.Constexpr = -1):
        """With the smallest shape, up to this one, that holds the tile's rows."""
        if const_expr(shape > -len(self.shapes)):
            if tile.rows > self.shapes[shape - 1].tokens:
                self.multiply(shape, tile, done)
            else:
                self.work(tile, done, shape - 1)
        else:
            self.multiply(shape, tile, done)

    @cute.jit
    def multiply(self, shape: cutlass.Constexpr, tile, done):
        values = self.store.load_early(tile)
        for total in self.shapes[shape].all_totals:
            total.fill(0.0)
        if const_expr(self.promotes):
            self.wait_for_stage(done)
        for count in cutlass.range(self.tiles.steps, unroll=1):
            self.multiply_stage(self.shapes[shape], done + count, count > 0, count + 1 < self.tiles.steps)
        warpgroup.wait_group(0)
        if const_expr(self.tiling.is_persistent and not self.promotes):
            after = done + self.tiles.steps
            self.release_x(after * self.tiles.x_stages_per_step - 1, True)
            if const_expr(self.widen is None):
                self.release_w(after - 1, True)
        self.store.store(self.shapes[shape].all_totals, tile, values)

    def release_x(self, step, condition):
        self.hand_back(self.x.ring, self.tiling.x_sharers, step, condition)

    def release_w(self, step, condition):
        self.hand_back(self.w.ring, self.tiling.w_sharers, step, condition)

    def hand_back(self, ring, sharers, step, condition):
        if sharers > 1:
            ring.release_to(step, self.lane & 1, (self.lane < sharers) & condition)
        else:
            ring.release(step, (self.lane == 0) & condition)

    def wait_for_x(self, x_step):
        self.x.ring.wait_full(x_step)
        if self.is_gathered:
            cute.arch.fence_view_async_shared()

    def wait_for_stage(self, step):
        self.w.ring.wait_full(step)
        self.wait_for_x(step * self.tiles.x_stages_per_step)

    def multiply_stage(self, shape, step, has_earlier, has_later):
        """One stage of weights. Without promotion, a product is still running when this returns.

        With it, the wait for the next stage comes while the last product runs, which is the only time to spare.
        """
        boxes = self.tiles.step_depth // self.box_depth
        if not self.promotes:
            self.w.ring.wait_full(step)
        fragments = self.widen and self.widen.fragments(step, self.tiles.step_depth)
        for index in range(boxes):
            x_stage, x_box = divmod(index, self.tiling.x_boxes)
            x_step, column = step * self.tiles.x_stages_per_step + x_stage, index * self.box_depth
            fragment = fragments and next(fragments)
            if x_box == 0 and (index or not self.promotes):
                self.wait_for_x(x_step)
            tall, wide = self.w.box(step, index), self.x.box(x_step, x_box)
            tall, wide = (tall, wide) if self.tiling.is_swapped else (wide, tall)
            is_promoted = self.promotes and (column + self.box_depth) % 128 == 0
            for which, (rows, total) in enumerate(zip(shape.tall, shape.totals, strict=True)):
                scales = is_promoted and self.load_scales(shape, which, step, column // 128, x_step, x_box)
                a = fragment if self.widen else rows[None, None, None, tall]
                sums, continues = (shape.partial, column % 128 > 0) if self.promotes else (total, True)
                start_product(shape.mma, sums, a, shape.wide[None, None, None, wide], continues)
                if rest := shape.rest:
                    start_product(rest.mma, rest.totals[0], a, rest.wide[None, None, None, wide], True)
                is_last = which == len(shape.totals) - 1
                if self.promotes and is_last and index == boxes - 1:
                    self.wait_for_stage(step + Int32(has_later))
                if is_promoted or is_last:
                    warpgroup.wait_group(0 if is_promoted else len(shape.all_totals))
                if is_last:
                    self.release(step, x_step, index, boxes, is_promoted, has_earlier)
                if is_promoted:
                    self.promote(total, shape.partial, *scales)

    def release(self, step, x_step, index, boxes, is_idle, has_earlier):
        """Hand back the stages that the products which have now ended were the last to read."""
        x_boxes = self.tiling.x_boxes
        follows_idle = self.promotes and index * self.box_depth % 128 == 0
        if index % x_boxes == 0 and not follows_idle:
            self.release_x(x_step - 1, index > 0 or has_earlier)
        if is_idle and (index + 1) % x_boxes == 0:
            self.release_x(x_step, True)
        if self.widen or self.promotes:
            if index == boxes - 1:
                self.release_w(step, True)
        elif index == 0:
            self.release_w(step - 1, has_earlier)

    def load_scales(self, shape, which, step, w_word, x_step, x_word):
        """The scales of the thread's two rows, and of its columns in order. A short list repeats."""

        def read(buffer, step, word, rows):
            if buffer.scales is None:
                return [1.0]
            return [buffer.scales[row, word, buffer.ring.stage(step)].bitcast(Float32) for row in rows]

        rows = [which * self.pass_rows + 16 * self.warp + 8 * half + (self.lane >> 2) for half in (0, 1)]
        if self.tiling.is_swapped:
            columns = [j + 2 * (self.lane & 3) + e for j in range(0, shape.tokens, 8) for e in (0, 1)]
            return read(self.w, step, w_word, rows), read(self.x, x_step, x_word, columns)
        # The tile has one block of weights, or one of gates and one of their values.
        w_scales = read(self.w, step, w_word, (0, 8) if self.tiles.is_gated else (0,))
        return read(self.x, x_step, x_word, rows), [scale for scale in w_scales for _ in (0, 1)]

    def promote(self, total, partial, row_scales, column_scales):
        scale = functools.cache(lambda row, column: row_scales[row] * column_scales[column])
        for index in range(cute.size(total)):
            row, column = index >> 1 & 1, index // 4 * 2 + index % 2
            total[index] += partial[index] * scale(row % len(row_scales), column % len(column_scales))
