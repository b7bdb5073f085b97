"""Where a tile's rows are in the weight, and which columns of the output they make.

In a gated tile, eight rows of one kind are followed by their eight partners, so that a thread holds both of a pair.
The copy engine brings them in that order. A shuffle is left as it is, and undone by the stores.
"""

import cutlass
from cutlass.experimental.cuda import tensor_map as tma

from fi_core.kernels.cute_parts import ROW_BYTES, in_units, pick

_MOST_AXES = 5  # of a descriptor


def operand_map(tiling, tensor, sizes, strides, rows):
    """A descriptor whose box is 128 bytes of `rows`, which has a size for each further axis."""
    box, promotion = [8 * ROW_BYTES // tensor.element_type.width, *rows], f"l2_{tiling.fetch_bytes}b"
    options = {"swizzle": tma.TensorMapSwizzle.s128b, "l2_promotion": getattr(tma.TensorMapL2Promotion, promotion)}
    return tma.create_tensor_map_tiled(tensor.iterator.toint(), tensor.element_type, sizes, strides, box, **options)


class RowOrder:
    def __init__(self, config, w_shape, columns):
        self.config, self.pairing, self.columns, self.w_shape = config, config.pairing, columns, w_shape
        self.shuffle_bits = {"shuffled": 2, "shuffled_64": 1}.get(config.w_order, 0)
        self.is_halves = self.pairing in ("gate_first", "up_first")
        self.is_grouped = len(w_shape) == 3 + config.is_blocked

    def weight_row(self, tile, row):
        """Rows past the end become ones that exist."""
        if not self.pairing:
            return cutlass.min(tile.first_column + row, self.columns - 1)
        if self.pairing == "up_1":
            return cutlass.min(2 * tile.first_column + row, 2 * self.columns - 1)
        pair, second = cutlass.min(tile.first_column + (row >> 4) * 8 + (row & 7), self.columns - 1), row >> 3 & 1
        return pair + second * self.columns if self.is_halves else pair + (pair & -32) + 32 * second

    def column_of(self, row):
        if self.pairing == "up_1":
            return (row >> 5) * 16 + (row & 7) * 2 + (row >> 4 & 1)
        if self.pairing:
            row = (row >> 4) * 8 + (row & 7)
        bits = self.shuffle_bits
        return row & -8 << bits | (row & 7) << bits | row >> 3 & (1 << bits) - 1 if bits else row

    def row_axes(self):
        """The size, stride in rows and box of each axis into which the descriptor splits the rows."""
        features, columns = self.config.tiling.features // self.config.tiling.w_sharers, self.columns
        if self.is_halves:
            return [(8, 1, 8), (2, columns, 2), (columns >> 3, 8, features // 16)]
        if self.pairing == "up_32":
            return [(8, 1, 8), (2, 32, 2), (4, 8, 4), (columns >> 5, 64, features // 64)]
        return [(self.w_shape[-2], 1, features)]

    @property
    def is_folded(self):
        """Whether there is no axis left to pick the weight. The one before then runs on through all weights."""
        return len(self.w_shape) - 1 + len(self.row_axes()) > _MOST_AXES

    def descriptor(self, w):
        *outer, (_, row_stride) = zip(w.shape, in_units(w), strict=False)
        axes = [(size, rows * row_stride, box) for size, rows, box in self.row_axes()]
        sizes, strides, box = map(list, zip(*axes, *((*axis, 1) for axis in outer[::-1]), strict=True))
        if self.is_folded:
            if self.config.is_blocked:
                strides[-2] = w.shape[-2] * row_stride  # the stride of a lone block may be anything
            sizes[-2:], strides, box = [sizes[-2] * sizes[-1]], strides[:-1], box[:-1]
        return operand_map(self.config.tiling, w, [w.shape[-1], *sizes], strides, box)

    def coordinates(self, tile, position, box_columns):
        """Of the tile's box at that position along K."""
        first, weight = tile.first_column, cutlass.max(tile.weight, 0)
        rows = {"": [first], "up_1": [2 * first], "up_32": [0, 0, 0, first >> 5]}.get(self.pairing, [0, 0, first >> 3])
        *inner, last = [0, *rows, position] if self.config.is_blocked else [position * box_columns, *rows]
        if not self.is_folded:
            return *inner, last, *[weight] * self.is_grouped
        size = self.w_shape[1] if self.config.is_blocked else self.row_axes()[-1][0]
        return *inner, pick(last < size, weight * size + last, -1)
