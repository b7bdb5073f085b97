"""The records by which attention's kernels hand work to each other. Both compilers read them."""

from typing import Any, NamedTuple

MAX_KEYS = 2**30  # of one request
MAX_POSITION = 2**29  # of a block mask's offsets and size, so that their sums with a length fit 32 bits
# A partial result is a row of fp32 values, then its log-sum-exp, padded so that rows start on 32-byte sectors.
PARTIAL_PADDING = 8
# A plan is a table of records: a header, the pieces in the order to run them, and from the far end back the merges.
RECORD_WORDS = 8
UNSPLIT = -1


class Keys(NamedTuple):
    """The cache and a `Batch`'s description of it. What the batch's form lacks is None."""

    k: Any
    kv_indptr: Any
    page_ids: Any
    last_page_len: Any
    kv_lens: Any
    errors: Any


class Header(NamedTuple):
    pieces: Any
    merges: Any
    tickets_taken: Any


class Piece(NamedTuple):
    """One tile of queries against one range of their request's keys, for any KV head."""

    q_first: Any  # a row of q
    q_count: Any
    origin: Any  # where the request's keys start: a row of k, an entry of page_ids, or a row of the page table
    key_first: Any
    key_end: Any
    horizon: Any  # the tile's query t sees the keys before horizon + t
    slot: Any  # where the partial result goes, or UNSPLIT
    failed: Any  # the request has a bad index, so its rows become NaN


class Merge(NamedTuple):
    """A tile of queries whose partial results are in `parts` slots from `first_slot` on."""

    q_first: Any
    q_count: Any
    first_slot: Any
    parts: Any
