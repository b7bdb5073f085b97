"""What the launcher hands to a product kernel."""

from typing import NamedTuple

from torch import Tensor

from fi_core.sizes import ceil_div

# Two operands in these formats meet as they are. In any other pair, a quantised x is first widened to bf16.
MULTIPLIED_AS_FP8 = ("fp8", "fp8_1x128", "fp8_128x128")
GATED = ("silu", "gelu", "gelu_tanh")


class Shaping(NamedTuple):
    """Numbers that shape the activation, each fp32 with one element or one for each weight.

    With `y = product * factors + bias`, the output is `out_factor * f(gate_factor * min(gate, limit))`, times
    `clamp(up, -limit, limit) + beta` if the activation is gated. For "silu", `f(g)` is `g * sigmoid(alpha * g)`.
    Without an activation it is `out_factor * y`.
    """

    alpha: Tensor | None = None
    beta: Tensor | None = None
    limit: Tensor | None = None
    gate_factor: Tensor | None = None
    out_factor: Tensor | None = None


UNSHAPED = Shaping()


class Piece(NamedTuple):
    """The operator's arguments for a window of rows, to which `x` and `out` are cut.

    `x` is 16-bit, or FP8 against FP8 weights. The groups' bounds still count rows from the top of the whole.
    """

    x: Tensor
    w: Tensor
    out: Tensor
    x_scales: Tensor | None = None
    w_scales: Tensor | None = None
    x_factor: Tensor | None = None
    w_factor: Tensor | None = None
    bias: Tensor | None = None
    indptr: Tensor | None = None
    counts: Tensor | None = None
    weight_ids: Tensor | None = None
    x_format: str | None = None
    w_format: str | None = None
    w_layout: str | None = None
    w_order: str | None = None  # "packed", or rows "shuffled" for tiles of 128 or "shuffled_64" for tiles of 64
    activation: str | None = None  # "silu", "gelu" and "gelu_tanh" are gated, and "relu2" is not
    w_constant: bool = False
    w_fits_fp16: bool = False
    batch_invariant: bool = False
    first_row: int = 0  # of the window
    all_rows: int = 0  # of the whole

    # Only experts use the rest. Their 2-D `out` has its rows sorted by weight.
    tiles: Tensor | None = None  # a list that the caller wrote, with room for `most_tiles(tile_rows)`
    tile_rows: int = 0  # from `choose_tile_rows`
    row_ids: Tensor | None = None  # int32: the row of `x` and `x_scales` for each row of `out` that a tile covers
    # Where a gated weight has its rows, before any shuffle: "gate_first" or "up_first" in halves, "up_32" with 32 up
    # rows before their 32 gates, or "up_1" with each up row before its gate, which needs the order "shuffled".
    pairing: str = "gate_first"
    shaping: Shaping = UNSHAPED

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED

    @property
    def is_ragged(self) -> bool:
        return self.indptr is not None or self.tiles is not None

    @property
    def groups(self) -> int:
        if self.indptr is not None:
            return self.indptr.shape[0] - 1
        if self.tiles is not None:
            return self.w.shape[0]
        return self.x.shape[0] if self.x.ndim == 3 else 1

    @property
    def is_listed(self) -> bool:
        """Whether its tiles depend on values on the device, and so come from a list."""
        return self.is_ragged or self.counts is not None or self.weight_ids is not None

    def most_tiles(self, tile_rows: int) -> int:
        return most_tiles(self.out.shape[-2], self.groups, self.is_ragged, tile_rows)


def most_tiles(rows: int, groups: int, is_ragged: bool, tile_rows: int) -> int:
    """`rows` are those of all ragged groups together, or else those of each group."""
    if is_ragged:
        return (rows + min(groups, rows) * (tile_rows - 1)) // tile_rows
    return groups * ceil_div(rows, tile_rows)
