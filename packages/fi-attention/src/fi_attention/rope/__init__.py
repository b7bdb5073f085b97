"""Rotary position embedding of queries and keys."""

import torch

from fi_attention.rope import launch, reference
from fi_core import Operator, public
from fi_core.checks import FLOATS, INDICES, check_tensor

_rope = Operator("rope", reference=reference.rope, launcher=launch.rope, writes=["query_out", "key_out"])


@public
def apply_rope_with_cos_sin_cache(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `query` and `key`, each `[tokens, heads * head_size]` or `[tokens, heads, head_size]`, rotated.

    Row `p` of the `[max_position, R]` cache holds the cosines, then the sines, of position `p`. The first `R` features
    of a head rotate, in pairs `(i, i + R / 2)` if `is_neox`, else `(2 * i, 2 * i + 1)`.
    """
    _check(positions, query, key, head_size, cos_sin_cache)
    query_out, key_out = query.new_empty(query.shape), key.new_empty(key.shape)
    _rope(query, key, positions, cos_sin_cache, head_size, is_neox, query_out, key_out)
    return query_out, key_out


@public
def apply_rope_with_cos_sin_cache_inplace(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
) -> None:
    """`apply_rope_with_cos_sin_cache`, written over `query` and `key`."""
    _check(positions, query, key, head_size, cos_sin_cache)
    _rope(query, key, positions, cos_sin_cache, head_size, is_neox, query, key)


def _check(
    positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor, head_size: int, cos_sin_cache: torch.Tensor
) -> None:
    (tokens,) = check_tensor("positions", positions, INDICES, 1)
    _, rotary_size = check_tensor("cos_sin_cache", cos_sin_cache, FLOATS, 2)
    if rotary_size % 2 or not 0 < rotary_size <= head_size:
        raise ValueError(f"cos_sin_cache has {rotary_size} columns, but needs an even 2 to head_size, {head_size}")
    for name, tensor in (("query", query), ("key", key)):
        shape = check_tensor(name, tensor, FLOATS, 2, 3)
        if shape[0] != tokens or (shape[1] % head_size if len(shape) == 2 else shape[2] != head_size):
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but needs a row for each of {tokens} positions, "
                f"and whole heads of head_size {head_size}"
            )
