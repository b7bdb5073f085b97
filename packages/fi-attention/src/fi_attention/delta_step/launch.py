import functools

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.cards import Card
from fi_core.gpu import Grid
from fi_core.jit.spec import Argument
from fi_core.sizes import ceil_div, next_power_of_2

# The elements of a warp's tile. The time of a few states is all latency, so they are spread over more warps.
_TILE, _SMALL_TILE = 2048, 512
_FEW_TILES_PER_SM = 32  # small ones
_KEY_FIRST_ROWS, _KEY_FIRST_WARPS = 32, 4  # these rows lie side by side, and fewer would not fill a cache line


def _indices(dtype: torch.dtype | None, rank: int = 1) -> Argument:
    return view(dtype, *[None] * rank, aligned=False) if dtype else None


@functools.lru_cache(4096)  # by shape, which spares a call even the grid's arithmetic
def _choose(
    card: Card,
    q_shape: torch.Size,
    v_shape: torch.Size,
    dtypes: tuple[torch.dtype, ...],
    optional_dtypes: tuple[torch.dtype | None, ...],
    key_first: bool,
    normalize: bool,
    writes: str,
) -> tuple[Spec, Grid]:
    (batch, tokens, key_heads, key_size), (heads, value_size) = q_shape, v_shape[2:]
    qkv, state, a, b, log_rate, dt_bias = dtypes
    slots, write_slots, history = optional_dtypes
    columns = max(next_power_of_2(key_size), 8)
    is_few = batch * heads * value_size * columns <= _FEW_TILES_PER_SM * card.sm_count * _SMALL_TILE
    warps = _KEY_FIRST_WARPS if key_first else 1
    rows = max(warps * (_SMALL_TILE if is_few else _TILE) // columns, _KEY_FIRST_ROWS if key_first else 1)
    rows = min(rows, warps * _TILE // columns, next_power_of_2(value_size))

    outer = None, 1 if tokens == 1 else None
    matrix = (key_size, value_size) if key_first else (value_size, key_size)
    keys = view(qkv, *outer, key_heads, key_size)
    arguments: dict[str, Argument] = dict(
        q=keys,
        k=keys,
        v=view(qkv, *outer, heads, value_size),
        state=view(state, None, heads, *matrix),
        a=view(a, *outer, heads, aligned=False),
        b=view(b, *outer, heads, aligned=False),
        A_log=view(log_rate, heads, aligned=False),
        dt_bias=view(dt_bias, heads, aligned=False),
        out=view(qkv, *outer, heads, value_size),
        scale="float32",
        errors="int64" if slots else None,
        slots=_indices(slots),
        write_slots=_indices(write_slots, 2 if writes == "every" else 1),
        history=view(history, None, None, heads, *matrix) if history else None,
    )
    prefetch = is_few and key_size == columns and value_size % rows == 0  # it has no mask
    constants: dict[str, int | str] = dict(
        ROWS=rows, COLUMNS=columns, KEY_FIRST=key_first, NORMALIZE=normalize, WRITES=writes, PREFETCH=prefetch
    )
    options = dict(num_warps=warps)
    spec = Spec("fi_attention.delta_step.kernels.step:delta_step", card.arch, arguments, constants, options)
    return spec, (batch * heads * ceil_div(value_size, rows) if tokens else 0, 1, 1)


def gated_delta_step(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,  # noqa: N803
    dt_bias: Tensor,
    slots: Tensor | None,
    write_slots: Tensor | None,
    history: Tensor | None,
    scale: float,
    key_first: bool,
    normalize: bool,
    update: bool,
    out: Tensor,
) -> None:
    dtypes = q.dtype, state.dtype, a.dtype, b.dtype, A_log.dtype, dt_bias.dtype
    optional_dtypes = (
        None if slots is None else slots.dtype,
        None if write_slots is None else write_slots.dtype,
        None if history is None else history.dtype,
    )
    writes = "every" if write_slots is not None and write_slots.ndim == 2 else "last" if update else "none"
    spec, grid = _choose(gpu.card, q.shape, v.shape, dtypes, optional_dtypes, key_first, normalize, writes)
    errors = None if slots is None else gpu.error_record("gated_delta_step")
    gpu.launch(spec, grid, q, k, v, state, a, b, A_log, dt_bias, out, scale, errors, slots, write_slots, history)
