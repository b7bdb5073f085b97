"""Tile sizes, and whether long sequences are split, from shapes alone."""

import functools
import math
from typing import NamedTuple

from fi_attention.delta_prefill.kernels.records import Gates
from fi_core import Card
from fi_core.checks import MAX_COUNT, MAX_HEADS, check_size
from fi_core.sizes import ceil_div, next_power_of_2, round_up

UNSPLIT = 2**31 - 1  # the length of a segment that holds any sequence
FACTORS = 3  # fp32 numbers for each token and head
ROWS = 64  # value rows of one warpgroup
PREPARED_HEADS = 8  # of one block
_WIDEST_SPLIT_KEYS = 128  # a transition must fit in shared memory
# Estimates for an H100 at size 128, in microseconds. With the general kernels and with the fused one: a chunk when its
# block has an SM to itself, and an SM's time for a chunk of a split sequence on a busy card.
_CHUNK_TIMES = {False: (1.2, 5.4), True: (2.6, 6.7)}
_LINK, _LAUNCHES = 2.2, 5.0  # linking one segment, and the two more launches


class Heads(NamedTuple):
    """A model's sizes."""

    q: int
    k: int
    v: int
    key_size: int
    value_size: int

    @property
    def total(self) -> int:
        return max(self.q, self.v)

    @property
    def keys(self) -> int:
        return max(next_power_of_2(self.key_size), 16)

    @property
    def summary(self) -> tuple[int, int, int]:
        return self.total, round_up(self.value_size, ROWS) + self.keys, self.keys

    def spare_bytes(self, chunk: int) -> int:
        """What each token leaves of its allowance of scratch, which is twice its q, k and v."""
        words = chunk + FACTORS + len(Gates._fields)
        return 4 * ((self.q + self.k) * self.key_size + self.v * self.value_size - self.total * words)


class Schedule(NamedTuple):
    chunk: int
    rows: int  # value rows of a block
    step: int  # tokens of a segment
    segments: int  # at most


def can_fuse(card: Card, heads: Heads) -> bool:
    return card.arch == 90 and heads.key_size == heads.value_size == 128


def stages(card: Card, heads: Heads, chunk: int, rows: int) -> int:
    """Chunks in flight. Before Hopper the current one is in registers, but counting it leaves room for the rest."""
    stage_bytes = 2 * chunk * (2 * heads.keys + 2 * chunk + rows)
    return max(min((card.shared_bytes - 2 * chunk * (rows + chunk + 16)) // stage_bytes, 3), 1)


def _step(card: Card, heads: Heads, chunk: int, tokens: int, sequences: int, is_fused: bool) -> int:
    """One wave of segments, if that repays the extra pass."""
    chunks, wave = ceil_div(tokens, 64), card.sm_count // heads.total
    segments = max(wave - (sequences - 1), wave // 2)  # each further sequence may add a short one
    segments = min(segments, math.isqrt(chunks))  # with more, linking them would take longer than a segment
    if segments < 3 or heads.keys > _WIDEST_SPLIT_KEYS:
        return UNSPLIT
    length = ceil_div(chunks, segments)
    longest = chunks / math.sqrt(sequences)  # a guess between equal lengths and one long sequence
    serial, split = _CHUNK_TIMES[is_fused]
    is_faster = length * split + segments * _LINK + _LAUNCHES < longest * serial
    fits = 4 * (segments + sequences) * math.prod(heads.summary) < tokens * heads.spare_bytes(chunk)
    return 64 * length if is_faster and fits else UNSPLIT


@functools.lru_cache(1024)
def schedule(card: Card, heads: Heads, tokens: int, sequences: int, is_fused: bool) -> Schedule:
    check_size("q", tokens, "tokens", MAX_COUNT)
    check_size("v" if heads.v > heads.q else "q", heads.total, "heads", MAX_HEADS)
    chunk = next((size for size in (64, 32) if is_fused or heads.spare_bytes(size) > 0), 16)
    step = _step(card, heads, chunk, tokens, sequences, is_fused)
    segments = tokens // step + sequences
    # Two warpgroups share their loads, but one is quicker where there are SMs to spare.
    is_crowded = segments * heads.total * ceil_div(heads.value_size, ROWS) > card.sm_count
    is_wide = is_crowded and heads.value_size > ROWS and heads.keys <= 128 and card.arch == 90
    return Schedule(chunk, 2 * ROWS if is_wide else ROWS, step, segments)
