"""The records by which attention's kernels hand work to each other, and constants. Both compilers read them."""

from typing import Any, NamedTuple

MAX_KEYS = 2**30  # of one request
MAX_POSITION = 2**29  # of a block mask's offsets and size, so that their sums with a length fit 32 bits
# A partial result is a row of fp32 values, then its log-sum-exp, padded so that rows start on 32-byte sectors.
PARTIAL_PADDING = 8
# The decoding kernel passes partial results on in parcels of this many columns, which take this many words.
PARCEL_COLUMNS, PARCEL_WORDS = 64, 136
# A plan is a table of records: a header, the pieces in the order to run them, and from the far end back the merges.
RECORD_WORDS = 16
UNSPLIT = -1
NO_FLOOR = -1024  # below key 0 for every query of a tile
LOW_BITS = 30
# Near 0 the quotient for tanh loses its last bits, which a large cap would magnify. Below this square, use the series.
TANH_REACH, TANH_SERIES = 0.04, (-1 / 3, 2 / 15, -17 / 315)


class Keys(NamedTuple):
    """The cache and a `Batch`'s description of it. What the batch's form lacks is None."""

    k: Any
    kv_indptr: Any
    page_ids: Any
    last_page_len: Any
    kv_lens: Any
    errors: Any


class Rule(NamedTuple):
    """The call's mask. What it lacks is None, or as noted."""

    block: Any  # 1 is the causal mask, and 0 hides no later key
    window: Any  # or -1
    q_offsets: Any
    kv_offsets: Any
    bits: Any  # a row for each query is a tree mask
    indptr: Any


class Scoring(NamedTuple):
    """How products become scores in base 2, and sums become results. What the call lacks is None."""

    scale: Any
    out_scale: Any
    soft_cap: Any
    sinks: Any
    device_scale: Any
    device_out_scale: Any


class Sight(NamedTuple):
    """The rule, worked out for a run of one request's queries.

    Query `t` of the run sees the keys from `floor + t` up to `horizon + (phase + t) // block * block`. Under a bit
    mask, each key from `masked_from` on also needs bit `(bit_high << LOW_BITS) + bit_low + t * pitch + key`.
    """

    floor: Any
    horizon: Any
    phase: Any
    masked_from: Any
    pitch: Any
    bit_low: Any
    bit_high: Any


class Header(NamedTuple):
    """Pieces make two queues: first those that share their keys with others, then the rest, which wait for memory.

    A persistent kernel runs both at once, so that tensor cores and memory are busy together.
    """

    pieces: Any
    merges: Any
    sharing_pieces: Any
    sharing_workers: Any  # these start on the first queue, and the others on the second
    sharing_ticket: Any
    streaming_ticket: Any


class Piece(NamedTuple):
    """One tile of queries against one range of their request's keys, for any KV head. A `Sight` follows it."""

    q_first: Any  # a row of q
    q_count: Any
    origin: Any  # where the request's keys start: a row of k, an entry of page_ids, or a row of the page table
    key_first: Any
    key_end: Any
    slot: Any  # where the partial result goes, or UNSPLIT
    failed: Any  # the request has a bad index, so its rows become NaN
    has_sinks: Any  # true of one piece for each tile


class Merge(NamedTuple):
    """A tile of queries whose partial results are in `parts` slots from `first_slot` on."""

    q_first: Any
    q_count: Any
    first_slot: Any
    parts: Any
