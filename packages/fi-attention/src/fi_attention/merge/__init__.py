"""Merging attention states: from the results over separate sets of keys, the result over all of them."""

import torch
from torch import Tensor

from fi_attention.merge import launch, reference
from fi_core import Operator, public
from fi_core.checks import FLOATS, check_shape, check_tensor
from fi_core.memory import allocate

_LSE = (torch.float32,)
_merge_state = Operator(
    "merge_state", reference=reference.merge_state, launcher=launch.merge_state, writes=["v_out", "s_out"]
)
merge_checked_in_place = Operator(
    "merge_state_in_place",
    reference=reference.merge_state_in_place,
    launcher=launch.merge_state_in_place,
    writes=["v", "s"],
)
_merge_states = Operator(
    "merge_states", reference=reference.merge_states, launcher=launch.merge_states, writes=["v_out", "s_out"]
)


@public
def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the merge of two states, each an output `[tokens, heads, size]` and its fp32 LSE in base 2.

    A row whose LSE is `-inf` adds nothing, whatever its output holds.
    """
    shape, rows = _check_pair(("v_a", "s_a", "v_b", "s_b"), v_a, s_a, v_b, s_b)
    v, s = allocate(v_a, shape, v_a.dtype), allocate(v_a, rows, torch.float32)
    _merge_state(v_a, s_a, v_b, s_b, v, s)
    return v, s


@public
def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """`merge_state`, written over `v` and `s`. Tokens for which the bool `mask` is False stay as they are."""
    shape, _ = _check_pair(("v", "s", "v_other", "s_other"), v, s, v_other, s_other)
    if mask is not None:
        check_shape("mask", mask, (torch.bool,), (shape[0],))
    merge_checked_in_place(v, s, v_other, s_other, mask)


@public
def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Return the merge of each token's states: `v` is `[tokens, states, heads, size]`, and `s` lacks the last axis."""
    tokens, states, heads, size = check_tensor("v", v, FLOATS, 4)
    check_shape("s", s, _LSE, (tokens, states, heads))
    v_out, s_out = allocate(v, (tokens, heads, size), v.dtype), allocate(v, (tokens, heads), torch.float32)
    _merge_states(v, s, v_out, s_out)
    return v_out, s_out


def _check_pair(
    names: tuple[str, str, str, str], v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor
) -> tuple[tuple[int, int, int], tuple[int, int]]:
    """Returns the shapes of an output and of an LSE."""
    tokens, heads, size = check_tensor(names[0], v_a, FLOATS, 3)
    shape, rows = (tokens, heads, size), (tokens, heads)
    check_shape(names[1], s_a, _LSE, rows)
    check_shape(names[2], v_b, (v_a.dtype,), shape)
    check_shape(names[3], s_b, _LSE, rows)
    return shape, rows
