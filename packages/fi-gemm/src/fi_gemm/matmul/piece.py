"""What the launcher hands to a product kernel."""

from typing import NamedTuple

from torch import Tensor

from fi_core.sizes import ceil_div

# Two operands in these formats meet as they are. In any other pair, a quantised x is first widened to bf16.
MULTIPLIED_AS_FP8 = ("fp8", "fp8_1x128", "fp8_128x128")


class Piece(NamedTuple):
    """The operator's arguments for a window of rows, to which `x` and `out` are cut.

    `x` is 16-bit, or FP8 against FP8 weights. The groups' bounds still count rows from the top of the whole.
    """

    x: Tensor
    w: Tensor
    out: Tensor
    x_scales: Tensor | None
    w_scales: Tensor | None
    x_factor: Tensor | None
    w_factor: Tensor | None
    bias: Tensor | None
    indptr: Tensor | None
    counts: Tensor | None
    weight_ids: Tensor | None
    x_format: str | None
    w_format: str | None
    w_layout: str | None
    w_order: str | None
    activation: str | None
    w_constant: bool
    batch_invariant: bool
    first_row: int  # of the window
    all_rows: int  # of the whole

    @property
    def groups(self) -> int:
        if self.indptr is not None:
            return self.indptr.shape[0] - 1
        return self.x.shape[0] if self.x.ndim == 3 else 1

    @property
    def is_listed(self) -> bool:
        """Whether its tiles depend on values on the device, and so come from the planner."""
        return self.indptr is not None or self.counts is not None or self.weight_ids is not None

    def most_tiles(self, tile_rows: int) -> int:
        return most_tiles(self.x.shape[-2], self.groups, self.indptr is not None, tile_rows)


def most_tiles(rows: int, groups: int, is_ragged: bool, tile_rows: int) -> int:
    """`rows` are those of all ragged groups together, or else those of each group."""
    if is_ragged:
        return (rows + min(groups, rows) * (tile_rows - 1)) // tile_rows
    return groups * ceil_div(rows, tile_rows)
