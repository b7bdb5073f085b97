import functools

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.gpu import Grid
from fi_core.sizes import ceil_div, next_power_of_2

_TILE = 2048  # two 16-byte loads a thread from each 16-bit state
_MANY_STATES = 16  # from here on, a tile holds several states of one row, so that few rows still load in parallel


@functools.lru_cache(4096)
def _choose(arch: int, dtype: torch.dtype, shape: torch.Size, masked: bool) -> tuple[Spec, Grid]:
    """`shape` is that of one state of a pair, or of a stack of states."""
    tokens, *states, heads, size = shape
    v, s = view(dtype, None, heads, size), view(torch.float32, None, heads, aligned=False)
    if states:
        stack = view(dtype, None, None, heads, size), view(torch.float32, None, None, heads, aligned=False)
        inputs = dict(v=stack[0], s=stack[1], v_other=None, s_other=None)
    else:
        inputs = dict(v=v, s=s, v_other=v, s_other=s)
    columns = min(next_power_of_2(size), _TILE)
    lines = _TILE // max(columns, 16)
    parts, rows = (lines, 1) if states and states[0] >= _MANY_STATES else (1, lines)
    spec = Spec(
        "fi_attention.merge.kernels.merge:merge",
        arch,
        dict(**inputs, mask=view(torch.bool, None, aligned=False) if masked else None, v_out=v, s_out=s),
        constants=dict(PARTS=parts, ROWS=rows, COLUMNS=columns, PASSES=max(ceil_div(size, columns), 1), TOGETHER=2),
    )
    return spec, (ceil_div(tokens * heads, rows), 1, 1)


def merge_state(gpu: Gpu, v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_out: Tensor, s_out: Tensor) -> None:
    if s_a.numel():
        gpu.launch(*_choose(gpu.card.arch, v_a.dtype, v_a.shape, False), v_a, s_a, v_b, s_b, None, v_out, s_out)


def merge_state_in_place(gpu: Gpu, v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None) -> None:
    if s.numel():
        gpu.launch(*_choose(gpu.card.arch, v.dtype, v.shape, mask is not None), v, s, v_other, s_other, mask, v, s)


def merge_states(gpu: Gpu, v: Tensor, s: Tensor, v_out: Tensor, s_out: Tensor) -> None:
    if s_out.numel():
        gpu.launch(*_choose(gpu.card.arch, v.dtype, v.shape, False), v, s, None, None, None, v_out, s_out)
