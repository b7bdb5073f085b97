"""Chooses attention's kernels and tiles. Pure functions of the card and the model, never of lengths."""

import functools
from typing import NamedTuple

import torch

from fi_attention.gqa.kernels.work import PARTIAL_PADDING, RECORD_WORDS
from fi_core import Card, Spec, view
from fi_core.jit.spec import Argument

_KERNELS = "fi_attention.gqa.kernels"
_RECORDS = view(torch.int32, None, RECORD_WORDS)
_SCALES: dict[str, Argument] = {"errors": "int64", "scale": "float32", "out_scale": "float32"}
FEW_ROWS = 16


class Layer(NamedTuple):
    """All that a call's kernels depend on. An index dtype is None where the batch's form has no such tensor."""

    card: Card
    dtype: torch.dtype
    qk_size: int
    v_size: int
    full_group: int
    page_size: int | None
    wants_lse: bool
    q_indptr: torch.dtype | None
    kv_indptr: torch.dtype | None
    page_ids: torch.dtype | None
    last_page_len: torch.dtype | None
    kv_lens: torch.dtype | None


class Tiles(NamedTuple):
    rows: int
    keys: int
    blocks_per_sm: int
    warps: int = 4
    stages: int = 3


class Kernels(NamedTuple):
    attend: Spec
    merge: Spec
    plan: Spec | None
    group: int
    tiles: Tiles
    merge_rows: int
    partial_width: int


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(min(number, limit), 0, -1) if number % divisor == 0)


def _max_rows(layer: Layer) -> int:
    """The accumulator of a taller tile would not fit the registers."""
    return 64 if max(layer.qk_size, layer.v_size) <= 256 else 16


def _group(layer: Layer) -> int:
    """The query heads packed into one tile. A larger group acts as several, which read the same KV head."""
    return largest_divisor(layer.full_group, _max_rows(layer))


def _general_tiles(layer: Layer, rows: int) -> Tiles:
    key_bytes = 2 * (max(_power_of_two(layer.qk_size), 16) + max(_power_of_two(layer.v_size), 16))
    keys = min(max(_power_of_two(32768 // key_bytes + 1) // 2, 16), 64)
    return Tiles(max(_power_of_two(rows), FEW_ROWS), keys, 3 if layer.card.shared_bytes > 200_000 else 2)


def _arguments(layer: Layer) -> dict[str, Argument]:
    def indices(dtype: torch.dtype | None, rank: int = 1) -> Argument:
        return dtype and view(dtype, *[None] * rank, aligned=False)

    slots = (None,) if layer.page_size is None else (None, layer.page_size)
    return {
        "q": view(layer.dtype, None, None, layer.qk_size),
        "k": view(layer.dtype, *slots, None, layer.qk_size),
        "v": view(layer.dtype, *slots, None, layer.v_size),
        "q_indptr": indices(layer.q_indptr),
        "kv_indptr": indices(layer.kv_indptr),
        "page_ids": indices(layer.page_ids, 2 if layer.kv_lens else 1),
        "last_page_len": indices(layer.last_page_len),
        "kv_lens": indices(layer.kv_lens),
        "out": view(layer.dtype, None, None, layer.v_size),
        "lse": view(torch.float32, None, None, aligned=False) if layer.wants_lse else None,
        "plan": _RECORDS,
        "merges": _RECORDS,
        "partials": view(torch.float32, None, None, None, _partial_width(layer)),
        # The planner reads only k's leading sizes, so one build serves every head size.
        "cache": view(layer.dtype, *slots, None, None, aligned=False),
        **_SCALES,
    }


def _partial_width(layer: Layer) -> int:
    return -(-layer.v_size // PARTIAL_PADDING) * PARTIAL_PADDING + PARTIAL_PADDING


def _pick(layer: Layer, names: str) -> dict[str, Argument]:
    """The named arguments, in order. Any other name is a count."""
    known = _arguments(layer)
    return {name: known.get(name, "int32") for name in names.split()}


def _general(layer: Layer, name: str, arguments: str, tiles: Tiles) -> Spec:
    group = _group(layer)
    return Spec(
        f"{_KERNELS}.general:{name}",
        layer.card.arch,
        _pick(layer, arguments),
        dict(GROUP=group, FANOUT=layer.full_group // group, ROWS=tiles.rows, KEYS=tiles.keys),
        dict(num_warps=tiles.warps, num_stages=tiles.stages),
    )


def _with_helpers(layer: Layer, attend: Spec, tiles: Tiles, planned: bool) -> Kernels:
    group, columns = _group(layer), _power_of_two(layer.v_size)
    # Decoding splits a few rows into many parts; prefill splits many rows into a few.
    merge_rows = 1 if tiles.rows == FEW_ROWS else 4
    merge = Spec(
        f"{_KERNELS}.merge:merge_splits",
        layer.card.arch,
        _pick(layer, "merges partials out lse"),
        dict(GROUP=group, ROWS=merge_rows, PARTS=min(4096 // columns, 32) // merge_rows, COLUMNS=columns),
        dict(maxnreg=128),  # left to itself, the assembler spills to fit more blocks
    )
    plan = Spec(
        f"{_KERNELS}.planner:plan_pieces",
        layer.card.arch,
        _pick(
            layer,
            "cache q_indptr kv_indptr page_ids last_page_len kv_lens plan merges errors "
            "causal requests tokens heads workers slots tile_tokens",
        ),
        dict(KEYS=tiles.keys),
    )
    return Kernels(attend, merge, plan if planned else None, group, tiles, merge_rows, _partial_width(layer))


@functools.cache
def for_shares(layer: Layer, q_len: int) -> Kernels | None:
    """The decoding kernel, if `q_len` queries fit one tile."""
    rows = q_len * _group(layer)
    if rows > _max_rows(layer):
        return None
    tiles = _general_tiles(layer, rows)
    arguments = (
        "q k v kv_indptr page_ids last_page_len kv_lens out lse merges partials errors scale out_scale "
        "causal requests q_len"
    )
    return _with_helpers(layer, _general(layer, "attend_shares", arguments, tiles), tiles, planned=False)


_PLANNED_ARGUMENTS = "q k v page_ids out lse plan partials errors scale out_scale section"


@functools.cache
def for_general_plan(layer: Layer, few_rows: bool) -> Kernels:
    tiles = _general_tiles(layer, _group(layer) if few_rows else _max_rows(layer))
    return _with_helpers(layer, _general(layer, "attend_planned", _PLANNED_ARGUMENTS, tiles), tiles, planned=True)


@functools.cache
def for_hopper_plan(layer: Layer) -> Kernels | None:
    """The CuTe DSL kernel, if it serves this layer. The copy engine moves eight rows or more at a time."""
    size = layer.qk_size
    if layer.card.arch != 90 or size not in (64, 128) or layer.v_size != size or (layer.page_size or 8) % 8:
        return None
    group, tiles = _group(layer), Tiles(rows=192 if size == 64 else 128, keys=128, blocks_per_sm=1)
    attend = Spec(
        f"{_KERNELS}.hopper:HopperAttention",
        layer.card.arch,
        _pick(layer, _PLANNED_ARGUMENTS),
        dict(group=group, fanout=layer.full_group // group, rows=tiles.rows, keys=tiles.keys),
        compiler="cute",
    )
    return _with_helpers(layer, attend, tiles, planned=True)
