"""The launch of a cluster for each row, and how its warps tell each other what they found.

Each sends its part to every block and waits for all the parts. So no block leaves while another still needs it, and
no warp gets more than one exchange ahead, for which two buffers are enough.
"""

import cutlass
from cutlass import Float32, Int32, const_expr, cute

from fi_core.kernels.cute_parts import (
    address_in_block,
    ceil_div,
    computed_here,
    load_bytes,
    pick,
    send_words,
    store_bytes,
)
from fi_core.ops.resident.kernels.lanes import across_lanes, add, sum_of_lanes
from fi_core.ops.resident.kernels.layout import (
    BINS,
    GROUP,
    HISTOGRAM,
    MOST_WARPS,
    RECORD_BYTES,
    RECORDS,
    SM_WARPS,
    Layout,
)

_OF_RECORDS, _OF_HISTOGRAMS = range(2)
_HALF = 2 * BINS  # bytes of a histogram


class RowKernel:
    """The grid gives the clusters, their blocks and a block's warps. So only `is_clustered` needs its own build."""

    def __init__(self, itemsize, has_mask, is_clustered):
        self.itemsize, self.has_mask, self.is_clustered = itemsize, has_mask, is_clustered

    def layout(self, blocks, block_warps):
        return Layout(blocks if self.is_clustered else 1, block_warps, self.itemsize, self.has_mask)

    def start(self, kernel, grid, width, stream):
        layout = self.layout(*grid[1:])
        kernel.launch(
            grid=(grid[0] * layout.blocks, 1, 1),
            block=(32 * layout.block_warps, 1, 1),
            cluster=(layout.blocks, 1, 1) if self.is_clustered else None,
            smem=layout.shared_bytes(ceil_div(width, layout.warps * GROUP)),
            max_number_threads=(32 * SM_WARPS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )


class Cluster:
    def __init__(self, config):
        self.is_clustered, self.barriers = config.is_clustered, cute.arch.get_dyn_smem(cutlass.Int64, 128)
        self.layout = config.layout(Int32(cute.arch.cluster_size()), Int32(cute.arch.block_dim()[0]) >> 5)
        self.shared, self.lane = Int32(self.barriers.toint()), cute.arch.lane_idx()
        self.index = Int32((cute.arch.cluster_idx() if self.is_clustered else cute.arch.block_idx())[0])
        self.block = Int32(cute.arch.block_idx_in_cluster() if self.is_clustered else 0)
        self.warp_in_block = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.warp = self.block * self.layout.block_warps + self.warp_in_block
        self.turns = cute.make_rmem_tensor(2, Int32)
        self.turns.fill(0)
        self._prepare()

    @cute.jit
    def _prepare(self):
        if self.warp_in_block == 0:
            self._take_bins()
            if const_expr(self.is_clustered):
                if self.lane < 4:
                    cute.arch.mbarrier_init(self.barriers + self.lane, 1)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if const_expr(self.is_clustered):
            cute.arch.cluster_arrive_relaxed()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

    def join(self):
        """Once, before the first exchange."""
        if self.is_clustered:
            cute.arch.cluster_wait()

    def _exchange(self, kind, buffers, size, send):
        """Returns where the parts are, `size` bytes in all. `send` gets that address, and the barrier's."""
        turn = self.turns[kind]
        self.turns[kind] = turn + 1
        buffer, barrier = self.shared + buffers + (turn & 1) * size, self.barriers + (2 * kind + (turn & 1))
        cute.arch.sync_warp()
        send(buffer, Int32(barrier.toint()))
        if self.is_clustered:
            instruction = "mbarrier.arrive.expect_tx.shared.b64 _, [{$r0}], {$r1};"
            is_first = cute.arch.thread_idx()[0] == 0
            cute.arch.inline_ptx(instruction, read_only_args=[Int32(barrier.toint()), size], predicate=is_first)
            cute.arch.mbarrier_wait(barrier, turn >> 1 & 1)
        else:
            cute.arch.sync_threads()
        return buffer

    @cute.jit
    def _send_record(self, address, words, barrier):
        if self.lane < self.layout.blocks:
            if const_expr(self.is_clustered):
                _send(address, words, barrier, self.lane)
            else:
                store_bytes("shared", address, RECORD_BYTES, words)

    def share(self, *words):
        """Each warp gives up to four Int32, and gets for each a list: those of the warps in `senders`."""
        warps, record = self.layout.warps, [*words, *[Int32(0)] * (4 - len(words))]

        def send(buffer, barrier):
            self._send_record(buffer + self.warp * RECORD_BYTES, record, barrier)

        buffer = self._exchange(_OF_RECORDS, RECORDS, warps * RECORD_BYTES, send)
        addresses = [buffer + cutlass.min(sender, warps - 1) * RECORD_BYTES for sender in self.senders()]
        return list(zip(*(load_bytes("shared", x, RECORD_BYTES) for x in addresses), strict=True))[: len(words)]

    def senders(self):
        """Those past the last warp stand for it too, which changes no minimum or maximum."""
        lane = computed_here(self.lane)
        return [first + lane for first in range(0, MOST_WARPS if self.is_clustered else 32, 32)]

    def _before(self, shared, end):
        return [pick(sender < end, x, 0) for sender, x in zip(self.senders(), shared, strict=True)]

    def count(self, shared, end=None):
        """The sum of a list from `share`, over all warps or those before `end`."""
        return across_lanes("add", add(self._before(shared, self.layout.warps if end is None else end)))

    def total(self, shared):
        """The same for the bits of floats."""
        return sum_of_lanes(add([x.bitcast(Float32) for x in self._before(shared, self.layout.warps)]))

    def add_to_bin(self, index, amount, is_inside):
        """An atomic takes no predicate, and a branch costs more than adding to a spare bin."""
        operands = [self.shared + HISTOGRAM + 4 * pick(is_inside, index, BINS + self.lane), amount]
        cute.arch.inline_ptx("red.shared.add.u32 [{$r0}], {$r1};", read_only_args=operands)

    def _take_bins(self):
        """Reads and clears the block's histogram. A lane has 8 neighbouring bins."""
        addresses = [self.shared + HISTOGRAM + 32 * self.lane + half for half in (0, 16)]
        amounts = [amount for address in addresses for amount in load_bytes("shared", address, 16)]
        for address in addresses:
            store_bytes("shared", address, 16, [0] * 4)
        return amounts

    def merge_bins(self):
        """The first warp of each block calls this, for the sum of all blocks' histograms."""
        layout, amounts = self.layout, self._take_bins()
        if not self.is_clustered:
            return amounts
        size = (layout.blocks - 1) * 4 * BINS
        buffer = self._exchange(_OF_HISTOGRAMS, layout.histograms, size, lambda *to: self._send_bins(amounts, *to))
        return self._add_bins(amounts, buffer + 16 * self.lane)

    @cute.jit
    def _send_bins(self, amounts, buffer, barrier):
        for slot in cutlass.range(self.layout.blocks - 1, unroll=1):
            block, address = self.block - slot - 1, buffer + 4 * BINS * slot + 16 * self.lane
            block += pick(block < 0, self.layout.blocks, 0)
            _send(address, amounts[:4], barrier, block)
            _send(address + _HALF, amounts[4:], barrier, block)

    @cute.jit
    def _add_bins(self, amounts, address):
        for slot in cutlass.range(self.layout.blocks - 1, unroll=2):
            amounts = _plus_bins(amounts, address + 4 * BINS * slot)
        return amounts


def _plus_bins(amounts, address):
    others = load_bytes("shared", address, 16) + load_bytes("shared", address + _HALF, 16)
    return [a + b for a, b in zip(amounts, others, strict=True)]


def _send(address, words, barrier, block):
    send_words(address_in_block(address, block), words, address_in_block(barrier, block))
