import functools
import math

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.sizes import ceil_div, next_power_of_2

_PAIRS_IN_TILE = 512
_Rows = tuple[torch.dtype, tuple[int, ...]]  # a tensor's dtype and the shape of one row


@functools.cache
def _choose(
    arch: int, query: _Rows, key: _Rows, positions: torch.dtype, cache: _Rows, head_size: int, is_neox: bool
) -> tuple[Spec, int]:
    """The kernel, and how many programs share a token."""
    q, k, table = (view(dtype, None, *row) for dtype, row in (query, key, cache))
    q_heads, k_heads = (math.prod(row) // head_size for _, row in (query, key))
    pairs = next_power_of_2(cache[1][0] // 2)
    tile_heads = max(_PAIRS_IN_TILE // next_power_of_2(ceil_div(head_size, 2)), 1)
    q_tiles, k_tiles = ceil_div(q_heads, tile_heads), ceil_div(k_heads, tile_heads)
    spec = Spec(
        "fi_attention.rope.kernels.rope:rope",
        arch,
        dict(
            query=q,
            key=k,
            positions=view(positions, None, aligned=False),
            cos_sin_cache=table,
            query_out=q,
            key_out=k,
            errors="int64",
        ),
        constants=dict(
            HEAD_SIZE=head_size, IS_NEOX=is_neox, HEADS=tile_heads, PAIRS=pairs, Q_TILES=q_tiles, K_TILES=k_tiles
        ),
        options=dict(num_warps=2 if tile_heads * pairs >= _PAIRS_IN_TILE else 1),
    )
    return spec, q_tiles + k_tiles


def rope(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    query_out: Tensor,
    key_out: Tensor,
) -> None:
    shape = tuple(query.shape)  # slicing a torch.Size takes several times as long
    spec, tiles = _choose(
        gpu.card.arch,
        (query.dtype, shape[1:]),
        (key.dtype, tuple(key.shape)[1:]),
        positions.dtype,
        (cos_sin_cache.dtype, (cos_sin_cache.shape[1],)),
        head_size,
        is_neox,
    )
    if tiles:
        errors = gpu.error_record("rope")
        gpu.launch(spec, (shape[0] * tiles, 1, 1), query, key, positions, cos_sin_cache, query_out, key_out, errors)
