"""Which tiles a block works on. Every warp works this out for itself."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, const_expr, cute

from fi_core.kernels.cute_parts import ROW_BYTES, ceil_div, divide
from fi_gemm.matmul.kernels.hopper.order import RowOrder

# Tiles of x that run together against the same weights, so that L2 holds what a wave of blocks needs.
_BAND = 8


class Tile(NamedTuple):
    weight: Any  # -1 for rows that must be NaN
    group: Any
    first_row: Any
    rows: Any
    first_column: Any  # of the output


class Tiles:
    def __init__(self, config, x, w, out, tile_list):
        tiling = config.tiling
        self.tiling, self.tile_list, self.order = tiling, tile_list, RowOrder(config, w.shape, out.shape[-1])
        self.groups, self.rows, self.depth = x.shape[0] if len(x.shape) == 3 else 1, x.shape[-2], x.shape[-1]
        self.is_gated, self.columns = bool(config.pairing), out.shape[-1]
        self.tile_columns = tiling.features >> self.is_gated
        self.across = ceil_div(self.columns, self.tile_columns * tiling.sharers)
        self.rank = cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster())

        # A step is one stage of weights.
        self.step_depth = tiling.w_boxes * config.byte_holds * 8 * ROW_BYTES // w.element_type.width
        self.x_stages_per_step = self.step_depth * x.element_type.width // (8 * ROW_BYTES * tiling.x_boxes)
        self.first_step, self.steps = Int32(0), ceil_div(self.depth, self.step_depth)
        if not tiling.is_persistent:
            self.parts = cute.arch.block_in_cluster_dim()[0]
            edges = (divide(self.steps * (self.rank + edge), self.parts)[0] for edge in (0, 1))
            self.first_step, end = map(cute.arch.make_warp_uniform, edges)
            self.steps = end - self.first_step

    def count_down(self):
        if self.tile_list is None:
            return self.groups * ceil_div(self.rows, self.tiling.tokens)
        return cute.arch.make_warp_uniform(self.tile_list[0, 0])

    def find(self, index, down):
        band, within = divide(index, _BAND * self.across)
        across, row_tile = divide(within, cutlass.min(down - band * _BAND, _BAND))
        across, row_tile = map(cute.arch.make_warp_uniform, (across, row_tile + band * _BAND))
        column = (across * self.tiling.sharers + (self.rank if self.tiling.sharers > 1 else 0)) * self.tile_columns
        if self.tile_list is not None:
            return Tile(*(cute.arch.make_warp_uniform(self.tile_list[1 + row_tile, i]) for i in range(4)), column)
        group = Int32(0)
        if not isinstance(self.groups, int):
            group, row_tile = divide(row_tile, ceil_div(self.rows, self.tiling.tokens))
        first_row = row_tile * self.tiling.tokens
        return Tile(group, group, first_row, cutlass.min(self.rows - first_row, self.tiling.tokens), column)


class Worker:
    """A warp's role. It has `tiles`, and `work(tile, steps done)`."""

    @cute.jit
    def run(self, needs_inputs: cutlass.Constexpr = True):
        index, done, is_listed = cute.arch.cluster_idx()[0], Int32(0), self.tiles.tile_list is not None
        if const_expr(is_listed):
            wait_for_inputs()
        down = self.tiles.count_down()
        if index < down * self.tiles.across:
            tile = self.tiles.find(index, down)
            if const_expr(needs_inputs and not is_listed):
                wait_for_inputs()
            if const_expr(self.tiles.tiling.is_persistent):
                while index < down * self.tiles.across:
                    self.work(self.tiles.find(index, down), done)
                    index, done = index + cute.arch.cluster_dim()[0], done + self.tiles.steps
            else:
                self.work(tile, done)


def wait_for_inputs():
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
