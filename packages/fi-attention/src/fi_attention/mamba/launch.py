# ruff: noqa: N803, N806  # A, B, C and D are Mamba's own names
import functools

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.checks import MAX_HELD, check_size
from fi_core.jit.spec import Argument
from fi_core.sizes import ceil_div, next_power_of_2

# With more threads than a row has columns, Triton loads B and C where they are used, and not through shared memory.
_WARPS = 8
_LOADS, _FEW_LOADS = 4, 2  # of 16 bytes, for each thread
_FEW_BYTES_PER_SM = 32 << 10  # up to here the time is latency, and smaller tiles spread better
_REGISTERS = 80  # unless it is offered them, ptxas starts some of a step's loads only when others have arrived

_Kind = tuple[torch.dtype, int] | None


def _free(kind: _Kind) -> Argument:
    return view(kind[0], *[None] * kind[1], aligned=False) if kind else None


@functools.cache
def _choose(
    arch: int,
    sizes: tuple[int, int, int, int],
    is_few: bool,
    per_head: bool,
    dt_softplus: bool,
    updates: bool,
    has_targets: bool,
    rank: int,
    dtypes: tuple[torch.dtype, ...],
    *optional: _Kind,
) -> tuple[Spec, int]:
    """The kernel, and its blocks for each sequence."""
    heads, size, width, groups = sizes
    check_size("state", width, "columns", MAX_HELD)
    state, x, dt, A, B, C, D = dtypes
    z, dt_bias, sources, targets, accepted, cu_seqlens, buffer, buffer_rows = optional
    tokens, columns, per_warp = [None] * (rank - 2), next_power_of_2(width), 32 * 16 // state.itemsize
    loads = _FEW_LOADS if is_few or not per_head else _LOADS
    rows = min(max(_WARPS * per_warp * loads // columns, 1), next_power_of_2(size))
    arguments: dict[str, Argument] = dict(
        state=view(state, None, heads, size, width),
        x=view(x, *tokens, heads, size, aligned=False),
        dt=view(dt, *tokens, heads, size, aligned=False),
        A=view(A, heads, size, width, aligned=not per_head),
        B=view(B, *tokens, groups, width),
        C=view(C, *tokens, groups, width),
        D=view(D, heads, size, aligned=False),
        z=_free(z),
        dt_bias=_free(dt_bias),
        sources=_free(sources),
        targets=_free(targets),
        accepted=_free(accepted),
        cu_seqlens=_free(cu_seqlens),
        buffer=view(buffer[0], None, None, heads, size, width) if buffer else None,
        buffer_rows=_free(buffer_rows),
        out=view(x, *tokens, heads, size, aligned=False),
        pad_slot_id="int64",
        errors="int64",
    )
    constants: dict[str, int | str] = dict(
        TARGETS_NAME="dst_state_batch_indices" if has_targets else "state_batch_indices",
        UPDATES=updates,
        SOFTPLUS=dt_softplus,
        PER_HEAD=per_head,
        ROWS=rows,
        COLUMNS=columns,
    )
    # No two warps may hold the same element, or one could read what the other has already updated.
    options = dict(num_warps=min(max(rows * columns // per_warp, 1), _WARPS))
    if per_head and rank == 3 and not cu_seqlens and rows > 1:
        options["maxnreg"] = _REGISTERS
    spec = Spec("fi_attention.mamba.kernels.step:update_states", arch, arguments, constants, options)
    return spec, heads * ceil_div(size, rows)


def selective_state_update(
    gpu: Gpu,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor | None,
    dt_bias: Tensor | None,
    state_batch_indices: Tensor | None,
    dst_state_batch_indices: Tensor | None,
    num_accepted_tokens: Tensor | None,
    cu_seqlens: Tensor | None,
    intermediate_states_buffer: Tensor | None,
    intermediate_state_indices: Tensor | None,
    pad_slot_id: int,
    dt_softplus: bool,
    disable_state_update: bool,
    per_head: bool,
    out: Tensor,
) -> None:
    if not x.numel():
        return
    (_, heads, size, width), shape, card = state.shape, B.shape, gpu.card
    # A packed batch has one more, for the tokens that no sequence owns.
    sequences = shape[0] if cu_seqlens is None else cu_seqlens.shape[0]
    is_few = sequences * heads * size * width * state.itemsize <= _FEW_BYTES_PER_SM * card.sm_count
    has_targets = dst_state_batch_indices is not None
    optional = (
        z, dt_bias, state_batch_indices, dst_state_batch_indices if has_targets else state_batch_indices,
        num_accepted_tokens, cu_seqlens, intermediate_states_buffer, intermediate_state_indices,
    )  # fmt: skip
    spec, blocks = _choose(
        card.arch, (heads, size, width, shape[-2]), is_few, per_head, dt_softplus, not disable_state_update,
        has_targets, len(shape), (state.dtype, x.dtype, dt.dtype, A.dtype, B.dtype, C.dtype, D.dtype),
        *[None if tensor is None else (tensor.dtype, tensor.ndim) for tensor in optional],
    )  # fmt: skip
    errors = gpu.error_record("selective_state_update")
    gpu.launch(spec, (sequences * blocks, 1, 1), state, x, dt, A, B, C, D, *optional, out, pad_slot_id, errors)
