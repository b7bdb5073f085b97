"""What the Hopper kernel's warps share: tiles, their rings, and a mailbox that announces each piece."""

from typing import Any, NamedTuple

import cutlass
from cutlass import cute

from fi_attention.gqa.kernels.work import RECORD_WORDS, Piece, Sight

# A slot holds a piece and then its head. Nobody waits for a slot to empty: the query buffers already keep the
# writer within three pieces of the slowest reader.
MAILBOX_SLOTS, MAILBOX_WORDS = 4, RECORD_WORDS + 4
HEAD, FAILED = RECORD_WORDS, Piece._fields.index("failed")
NO_MORE_WORK = -1  # in place of a head


class Shared(NamedTuple):
    q: Any
    k: Any
    v: Any
    staging: Any
    mailbox: Any
    mail_ring: Any
    q_ring: Any
    k_ring: Any
    v_ring: Any

    def slot(self, turn):
        return self.mailbox[None, self.mail_ring.stage(turn)]

    def piece(self, turn):
        slot = self.slot(turn)
        return Piece(*(slot[word] for word in range(len(Piece._fields))))

    def sight(self, turn):
        slot = self.slot(turn)
        return Sight(*(slot[len(Piece._fields) + word] for word in range(len(Sight._fields))))

    def wait_for_head(self, turn):
        self.mail_ring.wait_full(turn)
        return cute.arch.make_warp_uniform(self.slot(turn)[HEAD])


def tile_count(piece, keys):
    """A piece with no keys still gets one tile, all of it zeros and masked."""
    return cutlass.max(cutlass.Int32(cutlass.Uint32(piece.key_end - piece.key_first + keys - 1) // keys), 1)
