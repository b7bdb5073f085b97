"""Sizes attention's launches from the shapes of its tensors, which bound the lengths that only the device knows."""

import functools
import math
from typing import Any, NamedTuple

import torch

from fi_attention.gqa import specs
from fi_attention.gqa.kernels.work import MAX_KEYS, PARCEL_COLUMNS, PARCEL_WORDS, RECORD_WORDS
from fi_core import Card, Spec
from fi_core.checks import MAX_COUNT, MAX_HEADS, check_size
from fi_core.gpu import Grid
from fi_core.sizes import ceil_div

_MAX_PARTIAL_BYTES = 48 << 20
# Splitting so few keys would cost more than the launch of the merge.
_NEVER_SPLIT_KEYS = 512
# Prompts of this mean length take a tile or two of keys, so the time goes to starting and ending.
_SHORT_PROMPT = 64
# Of one request, should the batch be skewed. The Hopper kernel would be far ahead on more.
_MOST_DIRECT_KEYS = 512
# Heads whose pieces run together. With more, too few blocks at a time would share one head's keys in L2.
_SECTION_HEADS = 8
# Of a whole batch, whose requests may share pages. The decode kernel counts its steps in 32 bits.
_MOST_DECODED_KEYS = 2**33


class Decode(NamedTuple):
    spec: Spec
    grid: Grid
    scratch_size: int


class Direct(NamedTuple):
    spec: Spec
    grid: Grid


class Pieces(NamedTuple):
    kernels: specs.Planned
    grid: Grid
    plan_shape: tuple[int, int]
    partials_shape: tuple[int, int, int, int]
    section: int  # or 0, for no planner

    @property
    def may_split(self) -> bool:
        return self.partials_shape[0] > 1


class Schedule(NamedTuple):
    """The ways to run a call, best first."""

    decode: Decode | None
    direct: Direct | None
    hopper: Pieces | None
    general: Pieces


def refuse_fp32(layer: specs.Layer) -> None:
    for name, dtype in ("q", layer.q), ("out", layer.out):
        if dtype is torch.float32:
            raise ValueError(f"{name} has dtype torch.float32, but on a GPU it needs 16 bits or torch.float8_e4m3fn")


def check_queries(tokens: int, heads: int, requests: int) -> None:
    check_size("q", heads, "heads", MAX_HEADS)
    check_size("q", tokens * heads, "rows over all its heads", MAX_COUNT)
    check_size("batch", requests, "requests", MAX_COUNT)


def _decode(layer: specs.Layer, heads: int, mean_rows: float) -> Decode | None:
    rows, blocks = 8 if mean_rows <= 8 else specs.FEW_ROWS, max(layer.card.sm_count // heads, 1)
    spec = specs.hopper_decode(layer, rows) if mean_rows <= rows else None
    parcels = blocks * heads * rows * layer.v_size // PARCEL_COLUMNS
    return Decode(spec, (heads, blocks, 1), parcels * PARCEL_WORDS) if spec else None


def _most_tiles(layer: specs.Layer, tile_tokens: int, requests: int, tokens: int) -> int:
    if not layer.q_indptr:
        return requests * ceil_div(tokens // requests, tile_tokens)
    # Every request may end in a part of a tile, and so may the padding.
    return min((tokens + (requests + 1) * (tile_tokens - 1)) // tile_tokens, tokens)


def _likely_tiles(tile_tokens: int, requests: int, tokens: int) -> int:
    """If the requests are equally long."""
    return requests * ceil_div(tokens, tile_tokens * max(requests, 1))


def _is_whole(layer: specs.Layer, requests: int, tokens: int, keys: int) -> bool:
    """Whether there are no more keys than whole prompts have."""
    unused_slots = requests * ((layer.page_size or 1) - 1) if layer.kv_indptr else 0
    return keys <= tokens + unused_slots


def size_pieces(
    layer: specs.Layer,
    kernels: specs.Planned,
    heads: int,
    requests: int,
    tokens: int,
    keys: int,
    never_split_keys: int = _NEVER_SPLIT_KEYS,
) -> Pieces:
    """`keys` bounds a request's, and is 0 to forbid splits."""
    tile_tokens, workers, is_hopper = kernels.rows // kernels.group, kernels.workers, kernels.attend.compiler == "cute"
    tiles, wave = _most_tiles(layer, tile_tokens, requests, tokens), workers // heads
    slots = min(4 * workers, _MAX_PARTIAL_BYTES // (4 * kernels.rows * layer.partial_width)) // heads
    is_whole, likely = _is_whole(layer, requests, tokens, keys), _likely_tiles(tile_tokens, requests, tokens)
    # Whole prompts gain from splits only if they are long and leave most workers idle.
    if keys <= never_split_keys or (is_whole and (keys <= 2048 or 2 * likely >= wave)):
        slots = 0

    # About one wave of pieces needs no planner if they are short, or so finely cut that few workers stay idle.
    # Short tiles wait for memory, which some idle workers do not slow.
    is_small = 0 < requests < kernels.direct_requests and tiles * heads <= 2 * workers
    parts = max(wave // max(likely, 1), 1)
    is_fine = parts >= (2 if kernels.rows == specs.TEAM_ROWS else 4)
    is_quick = is_whole and (likely <= wave or tokens >= 3 * tile_tokens * requests)
    if is_hopper and is_small and (is_fine or is_quick or (keys <= 1024 * parts and not is_whole)):
        slots = min(slots, wave) if wave > tokens // tile_tokens else 0
        pieces, section, grid = 0, 0, (max(tiles, slots) * heads, 1, 1)
    else:
        pieces, section = tiles + slots, specs.largest_divisor(heads, _SECTION_HEADS)
        grid = (min(workers, pieces * heads), 1, 1) if is_hopper else (pieces * section, heads // section, 1)
    shapes = (1 + pieces + slots // 2, RECORD_WORDS), (slots, heads, kernels.rows, layer.partial_width)
    return Pieces(kernels, grid, *shapes, section)


def _suits_short_tiles(layer: specs.Layer, tall_rows: int, heads: int, requests: int, tokens: int, keys: int) -> bool:
    """They multiply a third more slowly. They pay where tall ones would leave workers idle, or be mostly empty."""
    workers, rows = layer.card.sm_count, tokens * layer.group
    share = rows * heads / (specs.TEAM_ROWS * workers)
    if not (keys and _is_whole(layer, requests, tokens, keys)):
        return share <= 1 and 0 < share * keys <= 2048
    tall, short = (heads * _likely_tiles(n // layer.group, requests, tokens) for n in (tall_rows, specs.TEAM_ROWS))
    if tall <= workers:
        return short <= workers or (keys >= 512 * requests and 1.4 * tall <= workers)
    return share <= 4 and rows <= 3 * tall_rows * requests


def _direct(layer: specs.Layer, hopper: Pieces, heads: int, requests: int, tokens: int, keys: int) -> Direct | None:
    """For short whole prompts whose tiles all run at once. Hopper's short tiles are as quick, if not planned."""
    if hopper.kernels.rows == specs.TEAM_ROWS and not hopper.section:
        return None
    most_keys = min(2 * _SHORT_PROMPT * (requests if layer.kv_indptr else 1), _MOST_DIRECT_KEYS)
    is_short = requests < 32 and tokens <= _SHORT_PROMPT * requests and 0 < keys <= most_keys
    if not (is_short and _is_whole(layer, requests, tokens, keys) and (spec := specs.general_direct(layer))):
        return None
    tiles = _most_tiles(layer, layer.max_rows // layer.group, requests, tokens)
    return Direct(spec, (heads, tiles, 1)) if heads * tiles <= specs.DIRECT_BLOCKS * layer.card.sm_count else None


@functools.lru_cache(4096)  # spares every layer after the first this arithmetic
def schedule(
    card: Card,
    q_shape: torch.Size,
    v_shape: torch.Size,
    requests: int,
    pages: int,
    batch_invariant: bool,
    block: int | None,
    *kinds: Any,
) -> Schedule:
    """`pages` bounds a request's, and `kinds` are the fields of a `Layer` from `q` on."""
    (tokens, q_heads, qk_size), (*slots, kv_heads, v_size) = q_shape, v_shape
    layer = specs.Layer(card, qk_size, v_size, q_heads // kv_heads, slots[1] if len(slots) == 2 else None, *kinds)
    refuse_fp32(layer)
    check_queries(tokens, q_heads, requests)
    if layer.page_size is None:  # the kernels check a paged request's length
        check_size("k", slots[0], "rows", MAX_KEYS)
    # An invariant call must not choose its kernel, or cut its keys, by the batch.
    mean_rows = math.inf if batch_invariant else tokens * layer.full_group / max(requests, 1)
    heads, keys = q_heads // layer.group, 0 if batch_invariant else pages * (layer.page_size or 1)
    sizes = heads, requests, tokens, keys
    # Drafts and denoise steps give every request the same few queries, even where only the device can confirm it.
    is_draft = mean_rows <= specs.TEAM_ROWS and tokens % max(requests, 1) == 0
    is_even = not layer.q_indptr or is_draft or tokens == requests * (block or 0)
    hopper = specs.hopper_prefill(layer, False) if slots[0] else None  # the copy engine needs a cache that exists
    if hopper and ((is_even and mean_rows <= 2 * specs.TEAM_ROWS) or _suits_short_tiles(layer, hopper.rows, *sizes)):
        hopper = specs.hopper_prefill(layer, True)
    general = specs.general(layer, few_rows=mean_rows <= specs.FEW_ROWS)
    pieces = hopper and size_pieces(layer, hopper, *sizes)
    all_keys = keys if layer.kv_indptr else requests * keys
    return Schedule(
        _decode(layer, kv_heads, mean_rows) if all_keys <= _MOST_DECODED_KEYS else None,
        pieces and _direct(layer, pieces, *sizes),
        pieces,
        size_pieces(layer, general, *sizes),
    )
