"""Chooses the parts and the tiles of the one RoPE kernel."""

import functools
import math
import struct
from collections.abc import Mapping

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.jit.spec import Argument
from fi_core.sizes import next_power_of_2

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
_ABSENT = dict.fromkeys((*_ROWS, *_WEIGHTS, *_INDICES, *_FLOATS, *_FREQUENCIES))

_Kind = tuple[torch.dtype, tuple[int, ...]] | None  # a tensor's dtype, and its shape less the first axis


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
    arch: int,
    is_neox: bool,
    size: int,
    rotary: int,
    positions_name: str,
    names: tuple[str, ...],
    kinds: tuple[_Kind, ...],
    numbers: tuple[str, ...],
) -> tuple[Spec, list[tuple[int, int]]]:
    """The kernel, and each input's heads and rows in a tile."""
    given = {name: kind for name, kind in zip(names, kinds, strict=True) if kind}
    arguments: dict[str, Argument] = dict(_ABSENT)
    for name, (dtype, row) in given.items():
        arguments[name] = view(dtype, size) if name in _WEIGHTS else view(dtype, None, *row, aligned=name in _ROWS)
    for name in numbers:
        arguments[name] = "float32" if name in _FLOATS else "int64"

    nope_size, value_size = (given[name][1][-1] if name in given else 0 for name in ("key_nope", "value"))
    # With no cache to fill, the features that do not turn are often left in place, so they count for half.
    rows = _tile_rows(max(rotary, next_power_of_2(size - rotary) // (1 if "key_cache" in given else 2)))
    nope_rows, value_rows = _tile_rows(nope_size), _tile_rows(value_size)
    shapes = *[(size, rows)] * 2, *[(nope_size, nope_rows)] * 2, (value_size, value_rows)
    streams = []
    for name, (width, tile_rows) in zip(_SOURCES, shapes, strict=True):
        if name in given and width:
            streams.append((math.prod(given[name][1]) // width, tile_rows))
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
    # Slicing a torch.Size takes several times as long as a tuple.
    kinds = tuple([None if x is None else (x.dtype, tuple(x.shape)[1:]) for x in tensors.values()])
    spec, streams = _choose(gpu.card.arch, is_neox, size, rotary, positions_name, tuple(tensors), kinds, tuple(numbers))
    tokens, tiles = tensors["query"].shape[0], 0  # type: ignore[union-attr]
    for heads, rows in streams:
        tiles -= tokens * heads // -rows
    gpu.launch(spec, (tiles, 1, 1), *{**_ABSENT, **tensors, **numbers}.values(), gpu.error_record(operator))
