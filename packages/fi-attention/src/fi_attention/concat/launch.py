import functools

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.sizes import ceil_div, next_power_of_2

_TILE_BYTES = 4096  # of the wider part: two 16-byte loads a thread


@functools.cache
def _choose(arch: int, dtype: torch.dtype, heads: int, nope_size: int, rope_size: int) -> tuple[Spec, int]:
    """The kernel, and how many (token, head) rows a program copies."""
    tile = _TILE_BYTES // dtype.itemsize
    nope, rope = (min(next_power_of_2(size), tile) for size in (nope_size, rope_size))
    rows = tile // max(nope, rope, 16)
    spec = Spec(
        "fi_attention.concat.kernels.concat:concat_keys",
        arch,
        dict(
            k_nope=view(dtype, None, heads, nope_size),
            k_rope=view(dtype, None, 1, rope_size),
            k=view(dtype, None, heads, nope_size + rope_size),
        ),
        constants=dict(ROWS=rows, NOPE=nope, ROPE=rope, PASSES=ceil_div(max(nope_size, rope_size), tile)),
    )
    return spec, rows


def concat_keys(gpu: Gpu, k_nope: Tensor, k_rope: Tensor, k: Tensor) -> None:
    tokens, heads, nope_size = k_nope.shape
    if k.numel():
        spec, rows = _choose(gpu.card.arch, k.dtype, heads, nope_size, k_rope.shape[2])
        gpu.launch(spec, (ceil_div(tokens * heads, rows), 1, 1), k_nope, k_rope, k)
