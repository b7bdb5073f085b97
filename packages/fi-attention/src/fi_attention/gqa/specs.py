"""Chooses attention's kernels and tiles. Pure functions of the card and the model, never of lengths."""

import functools
import math
from typing import NamedTuple

import torch

from fi_attention.gqa.kernels.work import PARTIAL_PADDING, RECORD_WORDS
from fi_core import Card, Spec, view
from fi_core.jit.spec import LONG, Argument
from fi_core.sizes import ceil_div, next_power_of_2

_KERNELS = "fi_attention.gqa.kernels"
_BATCH = "kv_indptr page_ids last_page_len kv_lens"
_RULE = "q_offsets kv_offsets mask_bits mask_indptr"
_SCORING = "sinks device_scale device_out_scale"
_GENERAL = (
    f"q k v q_rope k_rope page_ids mask_bits {_SCORING} out lse plan partials errors scale out_scale soft_cap block "
    "rope_scale section"
)
_HOPPER = f"q k v {_BATCH} {_RULE} {_SCORING} out lse {{}} errors scale out_scale soft_cap block window requests {{}}"
FEW_ROWS = 16
DIRECT_BLOCKS = 3  # to an SM, of the general kernel with no planner
TEAM_ROWS = 64  # of one warpgroup of the Hopper kernel


class _HopperTiles(NamedTuple):
    rows: int
    keys: int
    q_stages: int
    kv_stages: int
    loader_registers: int = 40


# By the head sizes of k and v: the fastest on an H100 among tiles that fit its registers and shared memory.
_HOPPER_TILES = {
    (64, 64): _HopperTiles(192, 128, 2, 4, 32),
    (128, 128): _HopperTiles(128, 128, 2, 2),
    (192, 128): _HopperTiles(128, 128, 1, 2),
    (256, 256): _HopperTiles(128, 64, 1, 2),
}


class Layer(NamedTuple):
    """All that a call's kernels depend on. An index dtype is None where the call has no such tensor."""

    card: Card
    qk_size: int
    v_size: int
    full_group: int
    page_size: int | None
    q: torch.dtype
    kv: torch.dtype
    out: torch.dtype
    wants_lse: bool
    q_indptr: torch.dtype | None
    kv_indptr: torch.dtype | None
    page_ids: torch.dtype | None
    last_page_len: torch.dtype | None
    kv_lens: torch.dtype | None
    q_offsets: torch.dtype | None
    kv_offsets: torch.dtype | None
    mask_indptr: torch.dtype | None
    mask_rank: int | None
    has_cap: bool
    has_sinks: bool
    has_device_scale: bool
    has_device_out_scale: bool
    rope_size: int | None = None  # of a latent cache, which has no axis of heads and whose keys are also its values

    @property
    def has_slots(self) -> bool:
        """Whether `page_ids` holds each query's own token slots."""
        return bool(self.page_ids and not self.kv_indptr and not self.kv_lens)

    @property
    def max_rows(self) -> int:
        """Of the general kernel's tile. The accumulator of a taller one would not fit the registers."""
        return 64 if max(self.qk_size, self.v_size) <= 256 else FEW_ROWS

    @property
    def group(self) -> int:
        """The query heads packed into one tile. A larger group acts as several, which read the same KV head."""
        return largest_divisor(self.full_group, self.max_rows)

    @property
    def partial_width(self) -> int:
        return (ceil_div(self.v_size, PARTIAL_PADDING) + 1) * PARTIAL_PADDING

    def alignment(self, tile_keys: int) -> int:
        """Of a piece's first key, so that no copy crosses a page."""
        return 1 if self.has_slots else math.gcd(self.page_size or 1, tile_keys)


class Planned(NamedTuple):
    """A planner, the attention kernel that runs its pieces, and the merge."""

    plan: Spec
    attend: Spec
    merge: Spec
    rows: int
    group: int
    workers: int  # blocks of the attention kernel that run at once
    mergers: int  # the same, of the merge
    direct_requests: int = 32  # that a Hopper block can describe with no planner, the padding included


def largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(min(number, limit), 0, -1) if number % divisor == 0)


def arguments(layer: Layer, names: str) -> dict[str, Argument]:
    """The named arguments, in order. Any name not listed here is a count."""

    def table(dtype: torch.dtype | None, rank: int = 1) -> Argument:
        return view(dtype, *[None] * rank, aligned=False) if dtype else None

    slots = (None,) if layer.page_size is None else (None, layer.page_size)
    heads, rope = (None,) if layer.rope_size is None else (), layer.rope_size
    known: dict[str, Argument] = {
        "q": view(layer.q, None, None, layer.qk_size),
        "k": view(layer.kv, *slots, *heads, layer.qk_size),
        "v": view(layer.kv, *slots, None, layer.v_size) if heads else None,
        "q_rope": view(layer.q, None, None, rope) if rope else None,
        "k_rope": view(layer.kv, *slots, rope) if rope else None,
        # The planner reads only k's leading sizes, so one build serves every head size.
        "cache": view(layer.kv, *slots, *heads, None, aligned=False),
        "q_indptr": table(layer.q_indptr),
        "kv_indptr": table(layer.kv_indptr),
        "page_ids": table(layer.page_ids, 1 if layer.kv_indptr else 2),
        "last_page_len": table(layer.last_page_len),
        "kv_lens": table(layer.kv_lens),
        "q_offsets": table(layer.q_offsets),
        "kv_offsets": table(layer.kv_offsets),
        "mask_indptr": table(layer.mask_indptr),
        "mask_bits": view(torch.uint8, *[LONG] * layer.mask_rank, aligned=False) if layer.mask_rank else None,
        "sinks": table(torch.float32) if layer.has_sinks else None,
        "device_scale": table(torch.float32) if layer.has_device_scale else None,
        "device_out_scale": table(torch.float32) if layer.has_device_out_scale else None,
        "out": view(layer.out, None, None, layer.v_size),
        "lse": view(torch.float32, None, None, aligned=False) if layer.wants_lse else None,
        "plan": view(torch.int32, None, RECORD_WORDS),
        "partials": view(torch.float32, None, None, None, layer.partial_width),
        "scratch": view(torch.float32, None),
        "errors": "int64",
        "stamp": "int64",
        "scale": "float32",
        "out_scale": "float32",
        "rope_scale": "float32" if rope is not None and layer.kv.itemsize == 1 else None,
        "soft_cap": "float32" if layer.has_cap else None,
    }
    return {name: known.get(name, "int32") for name in names.split()}


def planned(
    layer: Layer, attend: Spec, rows: int, group: int, keys: int, blocks_per_sm: int, partial_cost: float | None = None
) -> Planned:
    """`partial_cost` is the time to store and merge a partial result, in tiles of keys."""
    plan = Spec(
        f"{_KERNELS}.general.planner:plan_pieces",
        layer.card.arch,
        arguments(
            layer, f"cache q_indptr {_BATCH} {_RULE} plan errors block window requests tokens heads workers slots"
        ),
        dict(
            TILE_TOKENS=rows // group,
            TILE_KEYS=keys,
            ALIGNMENT=layer.alignment(keys),
            TWO_QUEUES=int(attend.compiler == "cute"),
            PARTIAL_COST=partial_cost or max(rows * layer.v_size / (128 * keys), 1.0),
        ),
        dict(maxnreg=128),
    )
    merge = Spec(
        f"{_KERNELS}.general.merge:merge_splits",
        layer.card.arch,
        arguments(layer, "plan partials out lse"),
        dict(GROUP=group, FEW_ROWS=min(512 // next_power_of_2(layer.v_size), rows // 4, 16)),
        dict(maxnreg=168),  # left to itself, the assembler spills to fit more blocks
    )
    return Planned(plan, attend, merge, rows, group, blocks_per_sm * layer.card.sm_count, 3 * layer.card.sm_count)


@functools.cache
def general(layer: Layer, few_rows: bool) -> Planned:
    rows = max(next_power_of_2(layer.group), FEW_ROWS) if few_rows else layer.max_rows
    widest = next_power_of_2(max(layer.qk_size, layer.v_size))
    # 32 KB of keys and values at a time. A latent tile is both, but in FP8 so many would spill while they are widened.
    keys = min(8192 * (1 if layer.rope_size is None else layer.kv.itemsize) // widest, 64)
    # Triton spends a stage on page ids. Both counts give one buffer of keys, which fits the 99 KB of small cards.
    stages, is_small = 2 if layer.page_size is None else 3, rows * widest <= 2048
    fanout = layer.full_group // layer.group if layer.rope_size is None else 1  # a latent cache has no heads to pick
    attend = Spec(
        f"{_KERNELS}.general.attend:attend",
        layer.card.arch,
        arguments(layer, _GENERAL),
        dict(GROUP=layer.group, FANOUT=fanout, ROWS=rows, KEYS=keys, SLOTS=int(layer.has_slots)),
        dict(num_warps=8 if rows * widest > 8192 else 4, num_stages=stages, maxnreg=168 if is_small else 255),
    )
    return planned(layer, attend, rows, layer.group, keys, 3 if is_small else 2)


@functools.cache
def general_direct(layer: Layer) -> Spec | None:
    """For the layers that are light enough for `DIRECT_BLOCKS`."""
    if max(layer.qk_size, layer.v_size) > 128 or layer.kv.itemsize == 1 or layer.mask_rank:
        return None
    return Spec(
        f"{_KERNELS}.general.direct:attend_directly",
        layer.card.arch,
        arguments(layer, _HOPPER.format("q_indptr", "")),
        dict(GROUP=layer.group, FANOUT=layer.full_group // layer.group, ROWS=layer.max_rows, KEYS=64),
        dict(num_warps=4, num_stages=1, maxnreg=512 // DIRECT_BLOCKS // 8 * 8),
    )


@functools.cache
def hopper_prefill(layer: Layer, is_short: bool) -> Planned | None:
    """Short tiles take one warpgroup, and as many buffers of keys as fit."""
    tiles = _HOPPER_TILES.get((layer.qk_size, layer.v_size))
    if layer.card.arch != 90 or tiles is None:
        return None
    if layer.kv.itemsize == 1:
        # The loaders hold a tile of FP8 in their registers.
        tiles = tiles._replace(rows=128, keys=128 if layer.qk_size <= 128 else 64, loader_registers=88)
    elif (layer.page_size or 8) % 8:
        tiles = tiles._replace(rows=128, loader_registers=40)  # a third warpgroup leaves too few to gather small pages
    rows, stage_bytes = TEAM_ROWS if is_short else tiles.rows, 2 * tiles.keys * (layer.qk_size + layer.v_size)
    spare = layer.card.shared_bytes - 1024 - 2 * tiles.q_stages * rows * layer.qk_size
    if is_short:
        tiles = tiles._replace(rows=rows, kv_stages=spare // stage_bytes)
    # The copy engine can store a warp's 16 rows if they are whole groups.
    has_room = spare - tiles.kv_stages * stage_bytes >= 2 * tiles.rows * layer.v_size
    stages_output = int(has_room and 16 % layer.group == 0 and layer.out.itemsize == 2)
    attend = Spec(
        f"{_KERNELS}.hopper.prefill:PrefillAttention",
        layer.card.arch,
        arguments(layer, _HOPPER.format("partials", "q_indptr plan section")),
        dict(
            group=layer.group,
            fanout=layer.full_group // layer.group,
            alignment=layer.alignment(tiles.keys),
            stages_output=stages_output,
            **tiles._asdict(),
        ),
        compiler="cute",
    )
    return planned(layer, attend, tiles.rows, layer.group, tiles.keys, 1)


@functools.cache
def hopper_decode(layer: Layer, rows: int) -> Spec | None:
    """For tiles of 8 or 16 rows."""
    size = layer.v_size
    if layer.card.arch != 90 or layer.qk_size != size or size not in (64, 128, 256) or rows * size > 2048:
        return None
    if layer.q_indptr:
        return None
    step = 32 if size * layer.kv.itemsize <= 128 else 16  # about 8 KB in flight for each warp
    return Spec(
        f"{_KERNELS}.decode.kernel:DecodeAttention",
        layer.card.arch,
        arguments(layer, _HOPPER.format("scratch", "stamp")),
        dict(group=layer.full_group, rows=rows, step=step),
        compiler="cute",
    )
