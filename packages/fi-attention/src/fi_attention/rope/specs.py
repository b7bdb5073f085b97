"""Chooses the parts and the tiles of the one RoPE kernel."""

import functools
import math
import struct
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.checks import MAX_HEADS, MAX_HELD, check_size
from fi_core.gpu import Grid
from fi_core.jit.spec import Argument
from fi_core.sizes import ceil_div, next_power_of_2

_WARPS = 4
_TILE = 16 * 32 * _WARPS  # two 16-byte loads a thread
_GROUP_TOKENS = 64
# Left to itself, ptxas saves registers by waiting for one load before it starts the next.
_OPTIONS = dict(num_warps=_WARPS, maxnreg=128)

# The kernel's arguments, in order.
_SOURCES = "query", "key", "query_nope", "key_nope", "value"
_OUTS = "query_out", "key_out", "query_nope_out", "key_nope_out"
_ROWS = *_SOURCES, *_OUTS, "key_cache", "key_nope_cache", "value_cache", "table"
_WEIGHTS = "query_weight", "key_weight"
_INDICES = "positions", "indptr", "slots", "batch_indices", "cache_positions", "kv_indices", "kv_indptr"
_FLOATS = "query_scale", "key_scale", "value_scale", "eps", "weight_offset"
_FREQUENCIES = "ratio", "base", "gain", "slope", "bias"
_ARGUMENTS = *_ROWS, *_WEIGHTS, *_INDICES, *_FLOATS, *_FREQUENCIES

_Kinds = tuple[tuple[torch.dtype, tuple[int, ...]] | None, ...]  # each tensor's dtype and shape
_Settings = tuple[int, bool, int, int, str]  # the architecture, `is_neox`, `size`, `rotary` and `positions_name`


@functools.lru_cache(256)
def frequencies(
    rotary: int, theta: float, scale: float, low: float | None, high: float | None, old_context: int | None
) -> dict[str, int]:
    """The kernel's `Frequencies`. The last three arguments are Llama 3.1's."""
    values = [theta ** (-2 / rotary), 1 / scale / math.tau]
    if low is not None and high is not None and old_context is not None:
        width = max(high - low, 1e-9)
        values += [(1 - 1 / scale) / math.tau, old_context / math.tau / width, -low / width]
    return {name: struct.unpack("q", struct.pack("d", x))[0] for name, x in zip(_FREQUENCIES, values, strict=False)}


def _tile_rows(width: int) -> int:
    return max(_TILE // next_power_of_2(max(width, 8)), 1)


@functools.cache
def _choose(
    settings: _Settings, names: tuple[str, ...], kinds: _Kinds, numbers: tuple[str, ...]
) -> tuple[Spec, list[tuple[int, int]]]:
    """The kernel, and each input's heads and rows in a tile. These shapes lack their first axis."""
    arch, is_neox, size, rotary, positions_name = settings
    given = {name: kind for name, kind in zip(names, kinds, strict=True) if kind}
    arguments: dict[str, Argument] = dict.fromkeys(_ARGUMENTS)
    for name, (dtype, row) in given.items():
        arguments[name] = view(dtype, size) if name in _WEIGHTS else view(dtype, None, *row, aligned=name in _ROWS)
    for name in numbers:
        arguments[name] = "float32" if name in _FLOATS else "int64"

    nope_size, value_size = (given[name][1][-1] if name in given else 0 for name in ("key_nope", "value"))
    # With no cache to fill, the features that do not turn are often left in place. So they count for half, unless
    # they need narrow loads, which take more registers.
    is_light = "key_cache" not in given and rotary % 16 == 0
    rows = _tile_rows(max(rotary, next_power_of_2(size - rotary) // (2 if is_light else 1)))
    nope_rows, value_rows = _tile_rows(nope_size), _tile_rows(value_size)
    shapes = *[(size, rows)] * 2, *[(nope_size, nope_rows)] * 2, (value_size, value_rows)
    streams = []
    for name, (width, tile_rows) in zip(_SOURCES, shapes, strict=True):
        if name in given and width:
            heads = math.prod(given[name][1]) // width
            check_size(name, heads, "heads", MAX_HEADS)
            check_size(name, width, "features in a head", MAX_HELD)
            streams.append((heads, tile_rows))
        else:
            arguments[name] = None
    group = max(_GROUP_TOKENS, *(tile_rows for _, tile_rows in streams))  # so that it fills whole tiles

    constants: dict[str, int | str] = dict(
        IS_NEOX=is_neox,
        POSITIONS=positions_name,
        ROTARY=rotary,
        SIZE=size,
        ROWS=rows,
        NOPE_SIZE=nope_size,
        NOPE_ROWS=nope_rows,
        NOPE_COLUMN=size if "value" in given else 0,  # only MLA, which has no values, caches a key's parts apart
        VALUE_SIZE=value_size,
        VALUE_ROWS=value_rows,
        GROUP_TOKENS=group,
        GROUP_TILES=max(sum(group * heads // tile_rows for heads, tile_rows in streams), 1),
    )
    kernel = "fi_attention.rope.kernels.rope:rope"
    return Spec(kernel, arch, {**arguments, "errors": "int64"}, constants, _OPTIONS), streams


@functools.lru_cache(4096)  # by shape, which spares a call even the grid's arithmetic
def _prepare(
    settings: _Settings, names: tuple[str, ...], kinds: _Kinds, numbers: tuple[str, ...]
) -> tuple[Spec, Grid, Callable[..., tuple[Any, ...]]]:
    """The kernel, its grid, and what puts `(None, *tensors, *numbers)` in the kernel's order. The query is first."""
    spec, streams = _choose(settings, names, tuple(kind and (kind[0], kind[1][1:]) for kind in kinds), numbers)
    tokens = kinds[0][1][0] if kinds[0] else 0
    places = {name: place for place, name in enumerate(names + numbers, 1)}
    tiles = sum(ceil_div(tokens * heads, rows) for heads, rows in streams)
    return spec, (tiles, 1, 1), itemgetter(*(places.get(name, 0) for name in _ARGUMENTS))


def run(
    gpu: Gpu,
    operator: str,
    is_neox: bool,
    size: int,
    rotary: int,
    tensors: Mapping[str, Tensor | None],
    numbers: Mapping[str, float],
    positions_name: str = "positions",
) -> None:
    """Launch on the `tensors` and `numbers` that the kernel has by those names. Of a head's `size`, `rotary` turn."""
    kinds = tuple([None if x is None else (x.dtype, x.shape) for x in tensors.values()])
    settings = gpu.card.arch, is_neox, size, rotary, positions_name
    spec, grid, in_order = _prepare(settings, tuple(tensors), kinds, tuple(numbers))
    gpu.launch(spec, grid, *in_order((None, *tensors.values(), *numbers.values())), gpu.error_record(operator))
