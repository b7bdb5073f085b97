# ruff: noqa: N803  # A, B, C and D are Mamba's own names
"""The checks of `selective_state_update`, and the views that give its operator one form."""

from torch import Tensor

from fi_core.checks import FLOATS, INDICES, check_shape, check_tensor


def expanded(name: str, value: Tensor, shape: tuple[int, ...], shared_axes: int = 1) -> Tensor:
    """A parameter that may have one value for each head, in last axes of size 1."""
    if isinstance(value, Tensor) and value.shape == shape and value.dtype in FLOATS:
        return value
    found, per_head = check_tensor(name, value, FLOATS), (*shape[:-shared_axes], *[1] * shared_axes)
    if found != per_head:
        raise ValueError(f"{name} has shape {tuple(found)}, but needs {shape} or {per_head}")
    return value.expand(shape)


def is_per_head(dt: Tensor, A: Tensor, D: Tensor, dt_bias: Tensor | None) -> bool:
    """Whether all are expansions of one value for each head."""
    _, row_stride, column_stride = A.stride()
    return not (
        row_stride or column_stride or dt.stride(-1) or D.stride(1) or (dt_bias is not None and dt_bias.stride(1))
    )


def check_groups(B: Tensor, C: Tensor, tokens: tuple[int, ...], heads: int, width: int) -> tuple[Tensor, Tensor]:
    """Returns both with their group axis."""
    found = check_tensor("B", B, FLOATS, len(tokens) + 1, len(tokens) + 2)
    has_groups = len(found) == len(tokens) + 2
    if has_groups and (found[-2] == 0 or heads % found[-2]):
        raise ValueError(f"B has {found[-2]} groups, but needs a number that divides the {heads} heads")
    shape = (*tokens, found[-2], width) if has_groups else (*tokens, width)
    if found != shape:
        raise ValueError(f"B has shape {tuple(found)}, but needs {shape}")
    check_shape("C", C, FLOATS, shape)
    return (B, C) if has_groups else (B.unsqueeze(-2), C.unsqueeze(-2))


def count_sequences(cu_seqlens: Tensor) -> int:
    entries = check_tensor("cu_seqlens", cu_seqlens, INDICES, 1)[0]
    if entries == 0:
        raise ValueError("cu_seqlens is empty, but needs one more entry than there are sequences")
    return entries - 1


def check_slots(name: str, table: Tensor, sequences: int, columns: int) -> None:
    shape = check_tensor(name, table, INDICES, 1, 2)
    if shape[0] != sequences or (len(shape) == 2 and shape[1] < columns):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but needs ({sequences},) or ({sequences}, {columns} or more)"
        )


def check_buffer(buffer: Tensor, state_shape: tuple[int, ...], rows: int, length: int, cache_steps: int) -> None:
    name = "intermediate_states_buffer"
    shape = check_tensor(name, buffer, FLOATS, len(state_shape) + 1)
    check_shape(name, buffer, FLOATS, (shape[0], cache_steps or shape[1], *state_shape[1:]))
    if shape[0] < rows or shape[1] < length:
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs at least {rows} rows of {length} steps")
