# ruff: noqa: N803  # A, B, C and D are Mamba's own names
"""The checks of `selective_state_update`, and the views that give its operator one form."""

from typing import NamedTuple

from torch import Tensor

from fi_core.checks import FLOATS, INDICES, check_shape, check_tensor
from fi_core.remember import once_per_shapes

Shape = tuple[int, ...]


class Form(NamedTuple):
    """What a call's tensors lack of the operator's form."""

    shape: Shape  # of x
    lacks_heads: bool
    lacks_groups: bool
    expansions: tuple[Shape | None, ...]  # of dt, A, D and dt_bias, where they have one value for each head


@once_per_shapes
def check_tensors(
    settings: tuple[bool, int],
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor | None,
    dt_bias: Tensor | None,
    sources: Tensor | None,
    targets: Tensor | None,
    num_accepted_tokens: Tensor | None,
    cu_seqlens: Tensor | None,
    buffer: Tensor | None,
    buffer_rows: Tensor | None,
) -> Form:
    disable_state_update, cache_steps = settings
    state_shape = tuple(check_tensor("state", state, FLOATS, 3, 4))
    rank = len(state_shape) - 1
    shape = tuple(check_tensor("x", x, FLOATS, *((rank, rank + 1) if cu_seqlens is None else (rank,))))
    tokens, features = shape[: 1 - rank], state_shape[1:-1]
    if shape[1 - rank :] != features:
        raise ValueError(f"x has shape {shape}, but needs {(*tokens, *features)} for this state")
    expansions = (
        _expansion("dt", dt, shape),
        _expansion("A", A, state_shape[1:], 2),
        _expansion("D", D, features),
        None if dt_bias is None else _expansion("dt_bias", dt_bias, features),
    )
    if z is not None:
        check_shape("z", z, FLOATS, shape)
    has_groups = _check_groups(B, C, tokens, state_shape[1] if rank == 3 else 1, state_shape[-1])

    sequences = shape[0] if cu_seqlens is None else _count_sequences(cu_seqlens)
    length = shape[1] if len(tokens) == 2 else 1
    columns = 1 if disable_state_update else max(length, 1)
    if sources is not None:
        _check_slots("state_batch_indices", sources, sequences, columns if targets is None else 1)
    elif sequences > state_shape[0]:
        raise ValueError(f"state has {state_shape[0]} slots, but needs {sequences} without state_batch_indices")
    if targets is not None:
        _check_slots("dst_state_batch_indices", targets, sequences, columns)
    if num_accepted_tokens is not None:
        check_shape("num_accepted_tokens", num_accepted_tokens, INDICES, (sequences,))
        if sources is None or sources.ndim != 2:
            raise ValueError("num_accepted_tokens is given, but needs 2-D state_batch_indices to choose from")
    if buffer_rows is not None:
        check_shape("intermediate_state_indices", buffer_rows, INDICES, (sequences,))
        if buffer is None:
            raise ValueError("intermediate_state_indices is given, but needs intermediate_states_buffer")
    if buffer is not None:
        rows = sequences if sources is None and buffer_rows is None else 0
        _check_buffer(buffer, state_shape, rows, length, cache_steps)
    return Form(shape, rank == 2, not has_groups, expansions)


def is_per_head(dt: Tensor, A: Tensor, D: Tensor, dt_bias: Tensor | None) -> bool:
    """Whether all are expansions of one value for each head."""
    _, row_stride, column_stride = A.stride()  # with no argument, `stride` takes half the time
    return not (
        row_stride or column_stride or dt.stride()[-1] or D.stride()[1] or (dt_bias is not None and dt_bias.stride()[1])
    )


def _expansion(name: str, value: Tensor, shape: Shape, shared_axes: int = 1) -> Shape | None:
    """`shape`, if a parameter has one value for each head, in last axes of size 1."""
    found, per_head = check_tensor(name, value, FLOATS), (*shape[:-shared_axes], *[1] * shared_axes)
    if found == shape:
        return None
    if found != per_head:
        raise ValueError(f"{name} has shape {tuple(found)}, but needs {shape} or {per_head}")
    return shape


def _check_groups(B: Tensor, C: Tensor, tokens: Shape, heads: int, width: int) -> bool:
    """Returns whether they have a group axis."""
    found = check_tensor("B", B, FLOATS, len(tokens) + 1, len(tokens) + 2)
    has_groups = len(found) == len(tokens) + 2
    if has_groups and (found[-2] == 0 or heads % found[-2]):
        raise ValueError(f"B has {found[-2]} groups, but needs a number that divides the {heads} heads")
    shape = (*tokens, found[-2], width) if has_groups else (*tokens, width)
    if found != shape:
        raise ValueError(f"B has shape {tuple(found)}, but needs {shape}")
    check_shape("C", C, FLOATS, shape)
    return has_groups


def _count_sequences(cu_seqlens: Tensor) -> int:
    entries = check_tensor("cu_seqlens", cu_seqlens, INDICES, 1)[0]
    if entries == 0:
        raise ValueError("cu_seqlens is empty, but needs one more entry than there are sequences")
    return entries - 1


def _check_slots(name: str, table: Tensor, sequences: int, columns: int) -> None:
    shape = check_tensor(name, table, INDICES, 1, 2)
    if shape[0] != sequences or (len(shape) == 2 and shape[1] < columns):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but needs ({sequences},) or ({sequences}, {columns} or more)"
        )


def _check_buffer(buffer: Tensor, state_shape: Shape, rows: int, length: int, cache_steps: int) -> None:
    name = "intermediate_states_buffer"
    shape = check_tensor(name, buffer, FLOATS, len(state_shape) + 1)
    check_shape(name, buffer, FLOATS, (shape[0], cache_steps or shape[1], *state_shape[1:]))
    if shape[0] < rows or shape[1] < length:
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs at least {rows} rows of {length} steps")
