"""Chooses how the Hopper kernel cuts a product, by a model of its time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fi_core import Card
from fi_core.sizes import ceil_div, round_up
from fi_gemm.matmul.kernels.tiling import WIDEST, Tiling

_MOST_PARTS = 8
_MOST_STAGES = 12
# With about 256 rows each, many experts are a few rows over a tile of 256, and would read their weights again for them.
_ROOMY_ROWS = 288
_ROOMY_MEANS = 192, 320  # the least and most rows of an average expert


class Operands(NamedTuple):
    """What decides which tilings there are."""

    x_bits: int
    w_bits: int
    x_scale_bytes: int  # for each 128 bytes of a row
    w_scale_bytes: int
    promotes: bool
    may_unswap: bool  # all the weights in a tile, or all its gates and all their values, share their scales
    is_out_wide: bool
    is_gathered: bool
    is_grouped: bool


class Sizes(NamedTuple):
    groups: int
    rows: int  # in all groups together
    width: int  # rows of a weight
    depth: int
    grouping: str | None  # "ragged" or "masked", if only the device knows the groups' sizes
    tile_rows: int = 0  # if they are already chosen

    @property
    def weights_read(self) -> float:
        """As many as are likely, where only the device knows. The same goes for `tiles_down`."""
        return self.groups * (-math.expm1(-self.rows / self.groups) if self.grouping == "ragged" else 1)

    def tiles_down(self, tokens: int) -> float:
        if self.grouping != "ragged":
            return self.groups * ceil_div(self.rows // self.groups, tokens)
        # Routing is uneven, so take the groups' sizes to be exponentially distributed.
        return self.weights_read / -math.expm1(-tokens * self.weights_read / self.rows)


def _tiling(card: Card, operands: Operands, tokens: int, features: int, residents: int, sharers: int = 0) -> Tiling:
    """Fill shared memory with stages. A block is persistent if it has `sharers`."""
    # A token's scale costs least where the token has a thread's row.
    is_swapped = not (operands.x_bits == 8 and operands.may_unswap and tokens >= 128)
    teams = min((features if is_swapped else tokens) // 64, 2)
    # Groups take their weights from memory, not L2, so the largest FP8 tile trades its parcels for a fourth stage.
    most_parcels = 2 if is_swapped or tokens < 256 else 1 if operands.is_grouped else 4
    if is_roomy := tokens * features > 256 * 128:  # it too needs the room for a fourth stage
        most_parcels = 1
    parcels = min(tokens * features // (4096 * teams), most_parcels) if sharers else 0
    w_boxes = 128 // features if tokens <= 64 else 1
    x_depth = w_boxes * operands.x_bits // operands.w_bits  # in boxes
    x_boxes = min(x_depth, max(256 // (tokens * residents), 1))
    x_bytes = x_boxes * tokens * (128 + operands.x_scale_bytes)
    w_bytes = w_boxes * (128 * features + operands.w_scale_bytes * (features if is_swapped else 16))
    room = (card.shared_bytes + 1024) // residents - 1536 - 8192 * teams * parcels
    w_stages = min(max(room // (w_bytes + x_bytes * x_depth // x_boxes), 2), _MOST_STAGES)
    x_stages = min((room - w_stages * w_bytes) // x_bytes, _MOST_STAGES)
    w_stages = min((room - x_stages * x_bytes) // w_bytes, _MOST_STAGES)
    stages = x_stages, x_boxes, w_stages, w_boxes
    tiling = Tiling(tokens, features, int(is_swapped), teams, *stages, residents, parcels, sharers or 1)
    # The largest dense FP8 tile gains if a miss in L2 also fetches the next box's line.
    fetches_ahead = tokens == 256 and operands.x_bits == 8 and not operands.is_grouped
    return tiling._replace(reads_weights_once=int(is_roomy or not sharers), fetch_bytes=256 if fetches_ahead else 128)


def _heights_between(operands: Operands) -> tuple[int, ...]:
    """Dense blocks get their tiles in a fixed order, so a short last tile saves nothing, and equal tiles do."""
    if not operands.is_grouped:
        return 160, 192, 224
    return (192,) if operands.w_bits < operands.x_bits else ()  # widened weights allow only two widths in a kernel


@functools.cache
def tilings(card: Card, operands: Operands) -> list[Tiling]:
    # One warpgroup cannot widen weights as fast as they arrive.
    widths = (64, 128) if operands.w_bits == operands.x_bits else (128,)
    shapes: list[tuple[int, ...]] = [(tokens, features, 1) for tokens in (8, 16, 32, 64, 128) for features in widths]
    shapes += [(tokens, 128, 2) for tokens in (8, 16, 32)]
    if operands.is_out_wide:
        sharers = 1 if operands.is_gathered else 2
        shapes += [(64, 128, 1, sharers), (128, 128, 1, sharers), (128, widths[0], 1, 1)]
        if not operands.promotes or (operands.x_bits == 8 and operands.may_unswap):
            shapes.append((256, 128, 1, sharers))
        if not operands.promotes:
            shapes += [(tokens, 128, 1, sharers) for tokens in _heights_between(operands)]
    return [_tiling(card, operands, *shape) for shape in dict.fromkeys(shapes)]


def _usable_sms(card: Card, tiling: Tiling, parts: int) -> float:
    """A cluster lies within one GPC of about 16 SMs, and a few SMs take only small clusters."""
    gpcs, rest = divmod(card.sm_count - 12, 16)
    clusters = sum(sms * tiling.residents // parts for sms in [16] * gpcs + [rest])
    return card.sm_count if parts <= 2 else max(clusters * parts / tiling.residents, 1)


def _nanoseconds(card: Card, operands: Operands, sizes: Sizes, tiling: Tiling, parts: int) -> float:
    """The constants are fitted to an H100."""
    tokens, features, widens = tiling.tokens, tiling.features, operands.w_bits < operands.x_bits
    down, step = sizes.tiles_down(tokens), 1024 * tiling.w_boxes // operands.w_bits
    depth = ceil_div(ceil_div(sizes.depth, step), parts) * step
    filled = min(sizes.rows / down if sizes.grouping else sizes.rows // sizes.groups, tokens)
    loaded, multiplied = (
        min(max(filled + unit / 2, unit), tokens) for unit in (tiling.slice_rows, tiling.least_tokens(widens))
    )

    # One block: its operands arrive from L2 while it multiplies, and then its results leave.
    arriving = depth * (loaded * operands.x_bits + features * operands.w_bits) / 8 / 73
    clocks = max(multiplied / 2 + 2.4, multiplied / 4 + 29) if widens else max(multiplied / 2, 26)
    if operands.promotes:
        clocks *= 2.1 if tiling.is_swapped else 1.2
    multiplying = features / 64 * depth * operands.x_bits / 256 * clocks / 1.54
    stored = multiplied / 4 if sizes.grouping == "masked" else multiplied  # most of a group's room is usually empty
    leaving = stored * features / (300 if tiling.is_persistent else 6) + 650 * (parts > 1)

    # The busiest SM. Two blocks on it fill each other's gaps.
    blocks = down * ceil_div(sizes.width, features * tiling.sharers) * tiling.sharers * parts
    turns = math.ceil(blocks / _usable_sms(card, tiling, parts))
    working = turns * max(arriving, multiplying) * (0.885 if min(turns, tiling.residents) > 1 else 1)
    working += (ceil_div(turns, tiling.residents) - 1) * (leaving + (1100 if tiling.is_persistent else 1600))

    # The card. Too few SMs cannot keep memory busy, and blocks that could each have had one may crowd onto half.
    streaming = sizes.weights_read * sizes.width * sizes.depth * operands.w_bits / 8 / 3000
    streaming *= (down / sizes.weights_read) ** (0.25 if sizes.grouping else 0.04)  # L2 may lose a weight between tiles
    if sizes.grouping:
        # Once rows may share a weight, the last wave cannot be planned to be full.
        leaving += tiling.residents * max(arriving, multiplying) / 2 * min(sizes.rows / sizes.groups, 1)
    streaming *= max(1.22 if turns < tiling.residents else 1, min(0.6 * card.sm_count / blocks, 1.1))
    return math.sqrt(math.hypot(working**2, streaming**2)) + leaving + 1200 * (tiling.sharers > 1)


def _ways(card: Card, operands: Operands, sizes: Sizes) -> Iterator[tuple[Tiling, int]]:
    """The tilings that suit these sizes, each with the parts into which it could split K."""
    most_rows = sizes.rows if sizes.grouping == "ragged" else sizes.rows // sizes.groups
    most_rows = min(max(2 * most_rows - 1, 8), 128 if sizes.grouping == "masked" else 256)
    for tiling in tilings(card, operands):
        if tiling.tokens == sizes.tile_rows if sizes.tile_rows else tiling.tokens <= most_rows:
            steps = ceil_div(sizes.depth * operands.w_bits, 1024 * tiling.w_boxes)
            for parts in range(1 if tiling.is_persistent else min(steps, _MOST_PARTS)):
                yield tiling, parts + 1


def choose(card: Card, operands: Operands, sizes: Sizes) -> tuple[Tiling, int] | None:
    """Rows are rounded up, so that few choices are ever worked out, and a warm-up can meet them all."""
    if sizes.grouping == "ragged":
        rows = round_up(sizes.rows, 1 << max(sizes.rows.bit_length() - 3, 0))
    else:
        each = sizes.rows // sizes.groups
        rows = sizes.groups * round_up(each, 8 if each <= 256 else 32)
    return _quickest(card, operands, sizes._replace(rows=rows))


def _roomy(card: Card, operands: Operands) -> tuple[Tiling, int] | None:
    """The tiling of experts' products whose list has tiles of `_ROOMY_ROWS`."""
    if operands.w_bits < 16 or not operands.is_out_wide:
        return None
    if operands.is_gathered:  # the copy engine cannot share gathered rows, so the blocks share the weights
        return _tiling(card, operands, _ROOMY_ROWS // 2, 256, 1, 2)._replace(shares_weights=1, fetch_bytes=256), 1
    return _tiling(card, operands, _ROOMY_ROWS, 128, 1, 2), 1


def _suits_roomy(operands: Operands, sizes: Sizes) -> bool:
    """Experts' first product chooses the list for both. Its tiles are twice as wide, which must waste little."""
    least, most = _ROOMY_MEANS
    is_near = least * sizes.groups <= sizes.rows <= most * sizes.groups
    return operands.is_gathered and not sizes.tile_rows and is_near and -sizes.width % 256 <= sizes.width // 8


@functools.lru_cache(4096)
def _quickest(card: Card, operands: Operands, sizes: Sizes) -> tuple[Tiling, int] | None:
    way = min(_ways(card, operands, sizes), key=lambda way: _nanoseconds(card, operands, sizes, *way), default=None)
    if sizes.tile_rows == _ROOMY_ROWS or (way and way[0].tokens == 256 and _suits_roomy(operands, sizes)):
        return _roomy(card, operands) or way  # the model takes routing to be too uneven to see this gain
    return way


@functools.lru_cache(256)
def rows_of_a_piece(card: Card, rows: int, most: int, width: int) -> int:
    """Up to `most`: as many as cut the product into the fewest waves of the tallest tiles."""

    def waves(step: int) -> int:
        pieces = [step] * (rows // step) + [rows % step]
        return sum(ceil_div(ceil_div(each, WIDEST) * ceil_div(width, 128), card.sm_count) for each in pieces)

    whole = most - most % min(WIDEST, 1 << most.bit_length() - 1)
    return min(range(whole, whole // 2, -WIDEST), key=waves)


def choose_invariant(card: Card, operands: Operands, sizes: Sizes) -> tuple[Tiling, int] | None:
    """The same for any sizes."""
    return (_tiling(card, operands, 64, 128, 1), 1) if sizes.tile_rows in (0, 64) else None
