"""How the Hopper kernel cuts a product. The host chooses it, and the kernel is compiled for it."""

from typing import NamedTuple

WIDEST = 256  # columns of a wgmma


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
    shares_weights: int = 0  # in place of x. The two blocks then halve a tile's rows, and `tokens` is for each.
    reads_weights_once: int = 0  # so they should leave L2 before x does
    fetch_bytes: int = 128  # that L2 takes from memory when the copy engine misses

    @property
    def x_sharers(self) -> int:
        return 1 if self.shares_weights else self.sharers

    @property
    def w_sharers(self) -> int:
        return self.sharers // self.x_sharers

    @property
    def tile_rows(self) -> int:
        return self.tokens * self.w_sharers

    @property
    def is_persistent(self) -> bool:
        return self.parcels > 0

    @property
    def slice_rows(self) -> int:
        """A tile that is not full is loaded in as few slices as hold its rows."""
        return 64 if self.tokens == WIDEST else min(self.tokens, 32)

    def least_tokens(self, widens: bool) -> int:
        """A tile's rows are multiplied in multiples of this."""
        if not self.is_persistent:
            return self.tokens
        if self.shares_weights:
            return 32
        # With more than two widths of product beside widened weights, the assembler runs them one at a time.
        return max(self.tokens // 2, 64) if widens else 64 if self.is_swapped else 64 * self.teams
