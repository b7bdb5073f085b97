"""The loading warps: one for x and one for the weights, so that prepared weights need not wait for x to be written.

Data comes through the copy engine. Scales come a word at a time, which serves any layout and any strides.
"""

import cutlass
from cutlass import Int32, Int64, cute

from fi_core.kernels.cute_parts import (
    ROW_BYTES,
    ceil_div,
    copy_word,
    hold_for_copies,
    in_units,
    load_box,
    read_once_policy,
    row_coordinates,
    tensor_map,
)
from fi_gemm.matmul.kernels.hopper.tiles import Worker


def weight_map(config, w):
    """A descriptor whose last axis picks the weight, if there are several."""
    sizes, strides, features = list(w.shape[::-1]), in_units(w)[::-1], config.tiling.features
    box = [8 * ROW_BYTES // w.element_type.width, features]
    if config.activation:
        half, row = sizes[1] // 2, strides[0]
        sizes[1:2], strides[:1], box[1:] = [8, 2, half // 8], [row, half * row, 8 * row], [8, 2, features // 16]
    return tensor_map(w, sizes, strides, box + [1] * (len(sizes) - len(box)))


def offset_of(tensor, tile, row):
    """Of a row of x or of the output, in the copy engine's units."""
    *groups, rows = in_units(tensor)
    return sum((tile.group * stride for stride in groups), Int64(tile.first_row + row) * rows)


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

    def copy(self, target, addresses, first_word):
        """Scales past the end of a row become zero, whatever the padding holds."""
        rows, words = target.shape
        start = Int32(target.iterator.toint()) + 4 * (cute.arch.lane_idx() & rows - 1)
        for word in range(words):
            size = cutlass.max(cutlass.min(self.blocks * self.size - 4 * (first_word + word), 4), 0)
            offset = Int64(first_word + word) * self.word_stride
            for index, address in enumerate(addresses):
                copy_word(start + 4 * (word * rows + 32 * index), address + offset, size)


class Load(Worker):
    def __init__(self, tiles, buffer, descriptor, scales, stages_per_step):
        self.tiles, self.buffer, self.descriptor, self.scales = tiles, buffer, descriptor, scales
        self.stages_per_step = stages_per_step
        self.rows, self.box_columns = (cute.size(buffer.boxes, mode=[mode]) for mode in (0, 1))

    def scale_addresses(self, tile):
        if self.scales is None:
            return ()
        rows, lane = self.buffer.scales.shape[0], cute.arch.lane_idx()
        return tuple(self.scale_address(tile, first + (lane & rows - 1)) for first in range(0, rows, 32))

    def destination(self, step, box, row=0):
        start = (self.buffer.box(step, box) * self.rows + row) * self.box_columns
        return self.buffer.boxes.iterator + cute.assume(start, 8 * self.box_columns)

    @cute.jit
    def work(self, tile, done):
        addresses, place = self.scale_addresses(tile), self.locate(tile)
        done, first = done * self.stages_per_step, self.tiles.first_step * self.stages_per_step
        for count in cutlass.range(self.tiles.steps * self.stages_per_step, unroll=1):
            self.fill(done + count, first + count, place, addresses)

    def fill(self, step, position, place, addresses):
        buffer, boxes = self.buffer, self.buffer.stage_boxes
        buffer.ring.wait_empty(step)
        with cute.arch.elect_one():
            for box in range(boxes):
                self.start_box(place, position * boxes + box, step, box)
        if self.scales is not None:
            target = buffer.scales[None, None, buffer.ring.stage(step)]
            self.scales.copy(target, addresses, position * target.shape[1])
            hold_for_copies(buffer.ring.full(step))
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(buffer.ring.full(step), boxes * self.rows * ROW_BYTES)


class LoadWeights(Load):
    def __init__(self, config, tiles, buffer, descriptor, scales):
        if scales is not None:
            blocks = ceil_div(tiles.depth, config.block_size)
            scales = Scales(scales, config.w_format, config.w_layout, tiles.columns << tiles.is_gated, blocks)
        super().__init__(tiles, buffer, descriptor, scales, 1)
        self.config, self.is_grouped = config, tiles.tile_list is not None or not isinstance(tiles.groups, int)
        self.policy = None if config.tiling.is_persistent else read_once_policy()

    def scale_address(self, tile, row):
        return self.scales.row_address(cutlass.max(tile.weight, 0), self.tiles.weight_row(tile, row))

    def locate(self, tile):
        rows = (0, 0, tile.first_column >> 3) if self.config.activation else (tile.first_column,)
        return rows, (cutlass.max(tile.weight, 0),) * self.is_grouped

    def start_box(self, place, position, step, box):
        rows, weight = place
        within = (0, *rows, position) if self.config.is_blocked else (position * self.box_columns, *rows)
        full = self.buffer.ring.full(step)
        load_box(self.descriptor, (*within, *weight), self.destination(step, box), full, self.policy)


class LoadRows(Load):
    """Each block that shares the tile loads its part of the rows for all."""

    def __init__(self, config, tiles, buffer, descriptor, x, scales):
        if scales is not None:
            scales = Scales(scales, config.x_format, "", 0, ceil_div(tiles.depth, 128))
        super().__init__(tiles, buffer, descriptor, scales, tiles.x_stages_per_step)
        self.x, self.sharers = x, config.tiling.sharers
        self.own_rows = self.rows // self.sharers
        self.first_row = tiles.rank * self.own_rows if self.sharers > 1 else 0

    def scale_address(self, tile, row):
        return self.scales.row_address(tile.group, tile.first_row + cutlass.min(row, tile.rows - 1))

    def locate(self, tile):
        rows = cutlass.max(cutlass.min(tile.rows - self.first_row, self.own_rows), 0)
        return row_coordinates(offset_of(self.x, tile, self.first_row), in_units(self.x)[-1], rows, self.own_rows)

    def start_box(self, place, position, step, box):
        destination, full = self.destination(step, box, self.first_row), self.buffer.ring.full(step)
        load_box(self.descriptor, (position * self.box_columns, *place), destination, full, blocks=self.sharers)
