"""The loading warps: one for x and one for the weights, so that prepared weights need not wait for x to be written.

Data comes through the copy engine. Scales come a word at a time, which serves any layout and any strides, unless
they lie so that the engine can bring a tile's at once.
"""

import cutlass
from cutlass import Int32, Int64, Uint32, const_expr, cute
from cutlass.experimental.primitives import cp_async_bulk_tensor_shared_cluster_global

from fi_core.kernels.cute_parts import (
    ROW_BYTES,
    ceil_div,
    copy_or_zero,
    copy_word,
    hold_for_copies,
    in_units,
    load_box,
    load_run,
    read_once_policy,
)
from fi_gemm.matmul.kernels.hopper.order import operand_map
from fi_gemm.matmul.kernels.hopper.tiles import Worker


def rows_map(config, x):
    rows = [config.tiling.slice_rows, 1][: len(x.shape) - 1]
    return operand_map(config.tiling, x, x.shape[::-1], in_units(x)[::-1], rows)


def _load_for_both(descriptor, coordinates, destination, barrier, policy):
    """As `load_box` for two blocks, but with a policy."""
    operands = destination.to_llvm_ptr(), descriptor.get_ptr(), list(coordinates), barrier.to_llvm_ptr()
    cp_async_bulk_tensor_shared_cluster_global(*operands, [], multicast_mask=cutlass.Int16(3), l2_cache_hint=policy)


class Scales:
    """Finds the words of an operand's scales."""

    def __init__(self, tensor, format, layout, rows, blocks):
        self.tensor, self.layout, self.rows, self.blocks = tensor, layout, rows, blocks
        self.row_shift, self.size = 7 if format == "fp8_128x128" else 0, tensor.element_type.width // 8
        self.word_stride = {"128x4": 512, "8x4": 32}.get(layout) or 4 * tensor.stride[-1]

    def row_address(self, group, row):
        tensor, start = self.tensor, Int64(0)
        if len(tensor.shape) == 3:
            start = Int64(group) * tensor.stride[0]
        elif self.layout:
            row += group * self.rows
        if self.layout == "128x4":
            start += Int64(row & -128) * tensor.stride[-2] + ((row & 31) * 16 + (row >> 3 & 12))
        elif self.layout == "8x4":
            start += Int64(row & -8) * tensor.stride[-2] + (row & 7) * 4
        else:
            start += Int64(row >> self.row_shift) * tensor.stride[-2]
        return tensor.iterator.toint() + start * self.size

    def copy(self, target, first_rows, addresses, first_word):
        """Scales past the end of a row become zero, whatever the padding holds."""
        rows, words = target.shape
        start = Int32(target.iterator.toint()) + 4 * (cute.arch.lane_idx() & rows - 1)
        for word in range(words):
            size = cutlass.max(cutlass.min(self.blocks * self.size - 4 * (first_word + word), 4), 0)
            offset = Int64(first_word + word) * self.word_stride
            for first, address in zip(first_rows, addresses, strict=True):
                copy_word(start + 4 * (word * rows + first), address + offset, size)


class Load(Worker):
    def __init__(self, tiles, buffer, descriptor, scales, stages_per_step):
        self.tiles, self.buffer, self.descriptor, self.scales = tiles, buffer, descriptor, scales
        self.stages_per_step = stages_per_step
        self.rows, self.box_columns = (cute.size(buffer.boxes, mode=[mode]) for mode in (0, 1))

    def scale_addresses(self, tile):
        if self.scales is None:
            return ()
        within = cute.arch.lane_idx() & self.buffer.scales.shape[0] - 1
        return tuple(self.scale_address(tile, first + within) for first in self.scale_rows())

    def scale_rows(self):
        """The first of each 32 rows whose scales this warp copies."""
        return range(0, self.buffer.scales.shape[0], 32)

    def destination(self, step, box, row=0):
        start = (self.buffer.box(step, box) * self.rows + row) * self.box_columns
        return self.buffer.boxes.iterator + cute.assume(start, 8 * self.box_columns)

    @cute.jit
    def work(self, tile, done):
        addresses, offsets = self.scale_addresses(tile), self.row_offsets(tile)
        done, first = done * self.stages_per_step, self.tiles.first_step * self.stages_per_step
        for count in cutlass.range(self.tiles.steps * self.stages_per_step, unroll=1):
            self.fill(tile, done + count, first + count, addresses, offsets)

    def row_offsets(self, tile):
        return ()

    def fill(self, tile, step, position, addresses, offsets):
        buffer = self.buffer
        buffer.ring.wait_empty(step)
        rows = self.start_boxes(tile, step, position * buffer.stage_boxes, offsets)
        if self.scales is not None:
            target = buffer.scales[None, None, buffer.ring.stage(step)]
            self.scales.copy(target, self.scale_rows(), addresses, position * target.shape[1])
        if offsets or self.scales is not None:
            hold_for_copies(buffer.ring.full(step))
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(buffer.ring.full(step), buffer.stage_boxes * rows * ROW_BYTES)


class LoadWeights(Load):
    draws_tickets = True

    def __init__(self, config, tiles, buffer, descriptor, w, scales):
        if scales is not None:
            blocks = ceil_div(tiles.depth, config.block_size)
            scales = Scales(scales, config.w_format, config.w_layout, tiles.columns << tiles.is_gated, blocks)
        super().__init__(tiles, buffer, descriptor, scales, 1)
        # In rows that start between lines, two boxes share each line, so it must stay in L2.
        self.policy = read_once_policy(in_units(w)[-1] & 7 == 0) if config.tiling.reads_weights_once else None

    def scale_address(self, tile, row):
        return self.scales.row_address(cutlass.max(tile.weight, 0), self.tiles.order.weight_row(tile, row))

    def start_boxes(self, tile, step, first, offsets):
        """Returns the rows that the copy engine will bring. Blocks that share the weights each load half for both."""
        row, load = 0, load_box
        if self.tiles.tiling.shares_weights:
            row, load = self.tiles.rank * (self.rows // 2), _load_for_both
            tile = tile._replace(first_column=tile.first_column + (row >> self.tiles.is_gated))
        with cute.arch.elect_one():
            for box in range(self.buffer.stage_boxes):
                place = self.tiles.order.coordinates(tile, first + box, self.box_columns)
                load(self.descriptor, place, self.destination(step, box, row), self.buffer.ring.full(step), self.policy)
        return self.rows


class LoadRows(Load):
    """The blocks that share a tile take turns to load a slice for all."""

    def __init__(self, config, tiles, buffer, descriptor, x, scales):
        if scales is not None:
            scales = Scales(scales, config.x_format, "", 0, ceil_div(tiles.depth, 128))
        super().__init__(tiles, buffer, descriptor, scales, tiles.x_stages_per_step)
        self.x, self.sharers, self.slice_rows = x, config.tiling.x_sharers, config.tiling.slice_rows
        # A stage then holds one scale of each row, and no stage lies past a row's last scale.
        has_row_scales = scales is not None and not scales.row_shift and buffer.stage_boxes == self.stages_per_step == 1
        is_dense = descriptor is not None and tiles.tile_list is None  # grouped products gain nothing from it
        self.may_copy_at_once = has_row_scales and is_dense and config.tiling.is_persistent

    @cute.jit
    def work(self, tile, done):
        """Adjacent scales that start and end on 16 bytes take one copy, where words take a hundred instructions."""
        if const_expr(self.may_copy_at_once):
            start, stride = self.scales.row_address(tile.group, tile.first_row), self.scales.word_stride
            if (self.scales.tensor.stride[-2] == 1) & ((start | stride | 4 * tile.rows) & 15 == 0):
                for count in cutlass.range(self.tiles.steps, unroll=1):
                    self.fill_at_once(tile, done + count, count, start + Int64(count) * stride)
            else:
                Load.work(self, tile, done)
        else:
            Load.work(self, tile, done)

    def fill_at_once(self, tile, step, position, source):
        """Rows past the tile's last keep old scales, which reach only results that are not stored."""
        ring, size = self.buffer.ring, 4 * tile.rows
        target = self.buffer.scales[None, None, ring.stage(step)].iterator
        ring.wait_empty(step)
        rows = self.start_boxes(tile, step, position, ())
        with cute.arch.elect_one():
            load_run(source, size, target, ring.full(step))
            cute.arch.mbarrier_arrive_and_expect_tx(ring.full(step), rows * ROW_BYTES + size)

    def x_row(self, tile, row):
        return tile.first_row + cutlass.min(row, tile.rows - 1)

    def scale_address(self, tile, row):
        return self.scales.row_address(tile.group, self.x_row(tile, row))

    @cute.jit
    def start_boxes(self, tile, step, first, offsets):
        own = self.tiles.rank if const_expr(self.sharers > 1) else 0
        for turn in cutlass.range_constexpr(0, self.rows // self.slice_rows, self.sharers):
            row = (turn + own) * self.slice_rows
            if row < tile.rows:
                self.start_slice(tile, step, first, row)
        return tile.rows + self.slice_rows - 1 & -self.slice_rows

    def start_slice(self, tile, step, first, row):
        with cute.arch.elect_one():
            for box in range(self.buffer.stage_boxes):
                place = ((first + box) * self.box_columns, tile.first_row + row, tile.group)[: len(self.x.shape)]
                full = self.buffer.ring.full(step)
                load_box(self.descriptor, place, self.destination(step, box, row), full, blocks=self.sharers)


class GatherRows(LoadRows):
    """The copy engine cannot gather. Warps take turns at runs of rows, and eight lanes copy a row of a box."""

    def __init__(self, config, tiles, buffer, x, scales, row_ids, warp):
        super().__init__(config, tiles, buffer, None, x, scales)
        self.row_ids, self.lane, self.warp, self.warps = row_ids, cute.arch.lane_idx(), warp, config.copiers
        self.run_rows = 16 if self.rows % 32 == 16 else 32

    def first_rows(self):
        return [self.run_rows * self.warp + first for first in range(0, self.rows, self.run_rows * self.warps)]

    def scale_rows(self):
        return [cutlass.min(first, max(self.rows - 32, 0)) for first in self.first_rows()]

    def x_row(self, tile, row):
        return self.row_ids[super().x_row(tile, row)]

    def row_offsets(self, tile):
        stride = Int32(in_units(self.x)[0])
        return tuple(self.x_row(tile, first + self.lane) * stride for first in self.first_rows())

    @cute.jit
    def start_boxes(self, tile, step, first, offsets):
        for index in cutlass.range_constexpr(len(offsets)):
            if self.first_rows()[index] < tile.rows:
                self.copy_rows(step, first, self.first_rows()[index], offsets[index])
        return 0

    def copy_rows(self, step, first_box, first_row, offsets):
        """Rows past the tile's last repeat it, which takes fewer instructions than leaving them out."""
        chunk, fours = self.lane & 7, range(0, min(self.rows, self.run_rows), 4)
        start = Int32(self.destination(step, 0, first_row).toint()) + ROW_BYTES * (self.lane >> 3)
        starts = [start + 16 * (chunk ^ four + (self.lane >> 3)) for four in (0, 4)]
        byte = first_box * ROW_BYTES + 16 * chunk
        source, left = self.x.iterator.toint() + byte, self.tiles.depth * (self.x.element_type.width // 8) - byte
        offsets = [Uint32(cute.arch.shuffle_sync(offsets, four + (self.lane >> 3))) for four in fours]
        for four, offset in zip(fours, offsets, strict=True):
            for box in range(self.buffer.stage_boxes):
                target = starts[four // 4 % 2] + (box * self.rows + four) * ROW_BYTES
                copy_or_zero(target, source + 16 * Int64(offset) + box * ROW_BYTES, Int32(left > box * ROW_BYTES))
