import functools

import torch
from torch import Tensor

from fi_core import Card, Gpu, Spec, view
from fi_core.gpu import Grid
from fi_core.sizes import ceil_div, next_power_of_2

_WARP_ELEMENTS = 256  # one 16-byte load a thread from each 16-bit state
_MOST_COLUMNS = 2048
_MANY_STATES = 16


def _tiling(card: Card, rows: int, states: int, columns: int) -> tuple[dict[str, int], int]:
    """The kernel's constants, and its warps."""
    # A few long stacks load in parallel only if a tile holds several states of one row.
    is_long = states >= _MANY_STATES and rows <= 32 * states
    if is_long and rows <= 4 * states:
        return dict(PARTS=_MOST_COLUMNS // max(columns, 16), ROWS=1, TOGETHER=2), 4
    # A small merge is all latency, and a lone warp waits for no other.
    is_small = rows * columns <= 4 * states * card.sm_count * _WARP_ELEMENTS
    warps = max(1 if is_small else 4, columns // _WARP_ELEMENTS)
    lines = warps * _WARP_ELEMENTS // max(columns, 8)
    if is_long:
        return dict(PARTS=lines, ROWS=1, TOGETHER=8), warps
    return dict(PARTS=1, ROWS=lines, TOGETHER=4 if is_small else 2), warps


@functools.lru_cache(4096)
def _choose(card: Card, dtype: torch.dtype, shape: torch.Size, masked: bool) -> tuple[Spec, Grid]:
    """`shape` is that of one state of a pair, or of a stack of states."""
    tokens, *states, heads, size = shape
    v, s = view(dtype, None, heads, size), view(torch.float32, None, heads, aligned=False)
    if states:
        stack = view(dtype, None, None, heads, size), view(torch.float32, None, None, heads, aligned=False)
        inputs = dict(v=stack[0], s=stack[1], v_other=None, s_other=None)
    else:
        inputs = dict(v=v, s=s, v_other=v, s_other=s)
    columns = min(next_power_of_2(size), _MOST_COLUMNS)
    tiling, warps = _tiling(card, tokens * heads, states[0] if states else 2, columns)
    spec = Spec(
        "fi_attention.merge.kernels.merge:merge",
        card.arch,
        dict(**inputs, mask=view(torch.bool, None, aligned=False) if masked else None, v_out=v, s_out=s),
        constants=dict(tiling, COLUMNS=columns, PASSES=max(ceil_div(size, columns), 1)),
        options=dict(num_warps=warps),
    )
    return spec, (ceil_div(tokens * heads, tiling["ROWS"]), 1, 1)


def merge_state(gpu: Gpu, v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_out: Tensor, s_out: Tensor) -> None:
    if s_a.numel():
        gpu.launch(*_choose(gpu.card, v_a.dtype, v_a.shape, False), v_a, s_a, v_b, s_b, None, v_out, s_out)


def merge_state_in_place(gpu: Gpu, v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None) -> None:
    if s.numel():
        gpu.launch(*_choose(gpu.card, v.dtype, v.shape, mask is not None), v, s, v_other, s_other, mask, v, s)


def merge_states(gpu: Gpu, v: Tensor, s: Tensor, v_out: Tensor, s_out: Tensor) -> None:
    if s_out.numel():
        gpu.launch(*_choose(gpu.card, v.dtype, v.shape, False), v, s, None, None, None, v_out, s_out)
