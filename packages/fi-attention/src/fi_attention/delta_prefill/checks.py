"""The checks that both spellings of the prefill share."""

import torch
from torch import Tensor

from fi_core.checks import FLOATS, INDICES, check_shape, check_tensor

HALVES = (torch.bfloat16, torch.float16)
_MAX_SIZE = 256


def check_tokens(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: object) -> tuple[int, int, tuple[int, int, int]]:
    """The numbers of tokens and of sequences, and the shape of one state."""
    tokens, q_heads, key_size = check_tensor("q", q, HALVES, 3)
    k_shape, v_shape = check_tensor("k", k, (q.dtype,), 3), check_tensor("v", v, (q.dtype,), 3)
    heads = max(q_heads, v_shape[1])
    for name, shape in ("q", q.shape), ("k", k_shape), ("v", v_shape):
        if shape[0] != tokens or not shape[1] or heads % shape[1] or shape[1] > heads or not 0 < shape[2] <= _MAX_SIZE:
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but needs {tokens} tokens, "
                f"a number of heads that divides {heads}, and a size from 1 to {_MAX_SIZE}"
            )
    if k_shape[2] != key_size:
        raise ValueError(f"k has shape {tuple(k_shape)}, but needs the size of q, {key_size}")
    (bounds,) = check_tensor("cu_seqlens", cu_seqlens, INDICES, 1)
    if not bounds:
        raise ValueError("cu_seqlens is empty, but needs one entry more than there are sequences")
    return tokens, bounds - 1, (heads, v_shape[2], key_size)


def check_states(name: str, states: Tensor, rows: int | None, shape: tuple[int, int, int]) -> None:
    """`rows` is None for a pool, which may have any number."""
    found = check_tensor(name, states, FLOATS, 4)
    check_shape(name, states, FLOATS, (found[0] if rows is None else rows, *shape))
