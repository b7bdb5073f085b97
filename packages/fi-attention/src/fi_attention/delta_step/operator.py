"""The step's operator, and the checks that all its public names share."""

from typing import NamedTuple

from torch import Tensor

from fi_attention.delta_step import launch, reference
from fi_core import Operator
from fi_core.checks import FLOATS, INDICES, check_or_allocate, check_shape, check_tensor

_MAX_KEY_SIZE = 512  # some rows of a state must fit a warp's registers
_step = Operator(
    "gated_delta_step",
    reference=reference.gated_delta_step,
    launcher=launch.gated_delta_step,
    writes=["out", "state", "history"],
)


class Names(NamedTuple):
    """What a public function calls these arguments, for its errors."""

    state: str = "state"
    slots: str = "slots"
    write_slots: str = "write_slots"
    history: str = "history"
    out: str = "out"


def checked_step(
    names: Names,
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
    scale: float | None,
    key_first: bool,
    normalize: bool,
    update: bool,
    out: Tensor | None,
) -> Tensor:
    batch, tokens, key_heads, key_size = q_shape = check_tensor("q", q, FLOATS, 4)
    if not (key_heads and 0 < key_size <= _MAX_KEY_SIZE):
        raise ValueError(f"q has shape {tuple(q_shape)}, but needs a head or more, of size 1 to {_MAX_KEY_SIZE}")
    dtype = (q.dtype,)
    check_shape("k", k, dtype, q_shape)
    v_batch, v_tokens, heads, value_size = v_shape = check_tensor("v", v, dtype, 4)
    if v_batch != batch or v_tokens != tokens or heads % key_heads or not (heads and value_size):
        raise ValueError(
            f"v has shape {tuple(v_shape)}, but needs [{batch}, {tokens}, a multiple of {key_heads} heads, size], "
            "and no empty heads"
        )
    check_shape("a", a, FLOATS, (batch, tokens, heads))
    check_shape("b", b, FLOATS, (batch, tokens, heads))
    check_shape("A_log", A_log, FLOATS, (heads,))
    check_shape("dt_bias", dt_bias, FLOATS, (heads,))

    matrices = (heads, key_size, value_size) if key_first else (heads, value_size, key_size)
    if slots is None:
        check_shape(names.state, state, FLOATS, (batch, *matrices))
    else:
        check_shape(names.state, state, FLOATS, (check_tensor(names.state, state, FLOATS, 4)[0], *matrices))
        check_shape(names.slots, slots, INDICES, (batch,))
    if write_slots is not None:
        if slots is None or not update:
            lack = f"{names.slots} is None" if update else "the update of the state is turned off"
            raise ValueError(f"{names.write_slots} is given, but {lack}; it needs a pool that is updated")
        rank = len(check_tensor(names.write_slots, write_slots, INDICES, 1, 2))
        check_shape(names.write_slots, write_slots, INDICES, (batch, tokens)[:rank])
    if history is not None:
        shape = check_tensor(names.history, history, FLOATS, 5)
        if shape[0] < batch or shape[1] < tokens or shape[2:] != matrices:
            raise ValueError(
                f"{names.history} has shape {tuple(shape)}, but needs {(batch, tokens, *matrices)}, "
                "or more on the first two axes"
            )
    out = check_or_allocate(names.out, out, dtype[0], v_shape, v)
    scale = key_size**-0.5 if scale is None else scale
    _step(q, k, v, state, a, b, A_log, dt_bias, slots, write_slots, history, scale, key_first, normalize, update, out)
    return out
