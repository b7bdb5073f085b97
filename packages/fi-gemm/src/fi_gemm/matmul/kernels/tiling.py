"""How the Hopper kernel cuts a product. The host chooses it, and the kernel is compiled for it."""

from typing import NamedTuple


class Tiling(NamedTuple):
    tokens: int  # rows of x in a tile
    features: int  # rows of the weight in a tile
    is_swapped: int
    teams: int  # warpgroups that multiply
    x_stages: int
    x_boxes: int  # in a stage, each 128 bytes deep. A stage of weights is as deep as a whole number of these stages.
    w_stages: int
    w_boxes: int
    residents: int  # blocks that fit on one SM
    parcels: int = 0  # of output that each team of a persistent block can stage
    sharers: int = 1  # blocks that share a tile of x

    @property
    def is_persistent(self) -> bool:
        return self.parcels > 0

    @property
    def slice_rows(self) -> int:
        """A tile that is not full is loaded in as few slices as hold its rows."""
        return max(self.tokens // 4, min(self.tokens, 32))

    def least_tokens(self, widens: bool) -> int:
        """A tile's rows are multiplied in multiples of this."""
        if not self.is_persistent:
            return self.tokens
        # With more than two widths of product beside widened weights, the assembler runs them one at a time.
        return max(self.tokens // 2, 64) if widens else 64 if self.is_swapped else 64 * self.teams
