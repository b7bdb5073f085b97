"""How a cluster divides a row, and a block its shared memory. Launchers read this too."""

from typing import NamedTuple

GROUP = 256  # neighbouring tokens, which a warp handles in one step
EACH = GROUP // 32  # of them, for a lane
MOST_STEPS = 32  # a lane keeps the facts of one
MOST_BLOCKS, MOST_WARPS = 8, 128  # in a cluster
SM_WARPS = 28  # which leaves a thread 72 registers
BINS = 256
RECORD_BYTES = 16
# Offsets in bytes. Four barriers come first, and each lane has a spare bin.
VERDICT, HISTOGRAM = 32, 128
RECORDS = HISTOGRAM + 4 * (BINS + 32)


class Layout(NamedTuple):
    """What other warps or blocks send has two buffers, used in turn."""

    blocks: int
    block_warps: int
    itemsize: int
    has_mask: bool

    @property
    def warps(self) -> int:
        return self.blocks * self.block_warps

    @property
    def histograms(self) -> int:
        return RECORDS + (2 * self.warps * RECORD_BYTES + 127 & -128)

    @property
    def values(self) -> int:
        return self.histograms + 2 * (self.blocks - 1) * 4 * BINS

    @property
    def step_bytes(self) -> int:
        """A group's values, then its bits of the mask."""
        return GROUP * self.itemsize + (GROUP // 8 if self.has_mask else 0)

    def shared_bytes(self, steps: int) -> int:
        return self.values + self.block_warps * steps * self.step_bytes
