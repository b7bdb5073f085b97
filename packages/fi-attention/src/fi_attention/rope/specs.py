"""Chooses the parts and the tiles of the one RoPE kernel."""

import functools
import math
import struct
from collections.abc import Callable
from operator import attrgetter, itemgetter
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
_ARGUMENTS = *_ROWS, *_WEIGHTS, *_INDICES, *_FLOATS, *_FREQUENCIES, "errors"

_Given = tuple[tuple[str, tuple[torch.dtype, tuple[int, ...]]], ...]  # each tensor's name, dtype and row's shape
_dtype_and_shape = attrgetter("dtype", "shape")


@functools.lru_cache(256)
def frequencies(
    rotary: int, theta: float, scale: float, low: float | None, high: float | None, old_context: int | None
) -> tuple[int, ...]:
    """The kernel's `Frequencies`. The last three arguments are Llama 3.1's."""
    values = [theta ** (-2 / rotary), 1 / scale / math.tau]
    if low is not None and high is not None and old_context is not None:
        width = max(high - low, 1e-9)
        values += [(1 - 1 / scale) / math.tau, old_context / math.tau / width, -low / width]
    return struct.unpack(f"{len(values)}q", struct.pack(f"{len(values)}d", *values))


def _tile_rows(width: int) -> int:
    return max(_TILE // next_power_of_2(max(width, 8)), 1)


@functools.cache
def _choose(
    arch: int, is_neox: bool, size: int, rotary: int, positions_name: str, tensors: _Given, numbers: tuple[str, ...]
) -> tuple[Spec, list[tuple[int, int]]]:
    """The kernel, and each input's heads and rows in a tile."""
    given = dict(tensors)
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
    return Spec("fi_attention.rope.kernels.rope:rope", arch, arguments, constants, _OPTIONS), streams


class Form:
    """What an operator gives the kernel, by the kernel's names.

    Only the shapes of `rows` are read, of which the query is the first. `others` are vectors, or outputs shaped like
    their inputs, and may be None. The last `numbers` may be left out.
    """

    def __init__(self, operator: str, rows: str, others: str, numbers: str = "", positions: str = "positions") -> None:
        self._operator, self._positions_name = operator, positions
        self._rows, self._others, self._numbers = rows.split(), others.split(), numbers.split()
        self._prepared = functools.lru_cache(4096)(self._prepare)  # by shape, which spares even the grid's arithmetic

    def launch(
        self,
        gpu: Gpu,
        is_neox: bool,
        rows: tuple[Tensor, ...],
        others: tuple[Tensor | None, ...],
        numbers: tuple[float, ...] = (),
        size: int | None = None,
        rotary: int | None = None,
    ) -> None:
        """Of a head's `size` features, `rotary` turn. They default to the last sizes of the query and of the table."""
        dtypes = [x if x is None else x.dtype for x in others]
        spec, grid, in_order = self._prepared(
            gpu.card.arch, is_neox, size, rotary, len(numbers), *map(_dtype_and_shape, rows), *dtypes
        )
        gpu.launch(spec, grid, *in_order((None, gpu.error_record(self._operator), *rows, *others, *numbers)))

    def _prepare(
        self, arch: int, is_neox: bool, size: int | None, rotary: int | None, count: int, *kinds: Any
    ) -> tuple[Spec, Grid, Callable[..., tuple[Any, ...]]]:
        """The kernel, its grid, and what puts `(None, errors, *rows, *others, *numbers)` in the kernel's order."""
        given = {name: (dtype, shape[1:]) for name, (dtype, shape) in zip(self._rows, kinds, strict=False)}
        for name, dtype in zip(self._others, kinds[len(self._rows) :], strict=True):
            if dtype is not None:
                given[name] = dtype, given[name.removesuffix("_out")][1] if name in _OUTS else ()
        query_shape, numbers = kinds[0][1], self._numbers[:count]
        sizes = size or query_shape[-1], rotary or given["table"][1][0]
        spec, streams = _choose(arch, is_neox, *sizes, self._positions_name, tuple(given.items()), ("errors", *numbers))
        places = {name: place for place, name in enumerate(["errors", *self._rows, *self._others, *numbers], 1)}
        tiles = sum(ceil_div(query_shape[0] * heads, rows) for heads, rows in streams)
        return spec, (tiles, 1, 1), itemgetter(*(places.get(name, 0) for name in _ARGUMENTS))
