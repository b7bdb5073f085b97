"""The leading warp of the prefill kernel, which loads each piece's queries before its keys."""

import cutlass
from cutlass import cute

from fi_attention.gqa.kernels.hopper.feed import Feed
from fi_core.kernels.cute_parts import ROW_BYTES, load_box


class QueryFeed(Feed):
    def __init__(self, config, shared, copy, q_map, q_dtype):
        super().__init__(shared.mail, copy)
        self.config, self.shared, self.q_map = config, shared, q_map
        self.box_columns = 8 * ROW_BYTES // q_dtype.width

    def open_piece(self, turn, head):
        self.shared.q_ring.wait_empty(turn)
        super().open_piece(turn, head)
        self.load_queries(turn, head)

    @cute.jit
    def load_queries(self, turn, head):
        tiles, ring, group = self.shared.q, self.shared.q_ring, self.config.group
        q_first, columns = self.mail.piece(turn).q_first, range(0, cute.size(tiles, mode=[1]), self.box_columns)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(
                ring.full(turn), self.config.rows // group * group * len(columns) * ROW_BYTES
            )
            for index in cutlass.range_constexpr(len(columns)):
                column = columns[index]
                destination = tiles.iterator + tiles.layout((0, column, ring.stage(turn)))
                load_box(self.q_map, (column, head * group, q_first), destination, ring.full(turn))
