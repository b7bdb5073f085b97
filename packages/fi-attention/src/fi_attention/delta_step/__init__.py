"""The gated delta rule's step: one token, or a few draft tokens, for each request."""

from torch import Tensor

from fi_attention.delta_step.operator import Names, checked_step
from fi_core import public

__all__ = ["gated_delta_step"]

_NAMES = Names()


@public
def gated_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,  # noqa: N803
    dt_bias: Tensor,
    *,
    slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    history: Tensor | None = None,
    scale: float | None = None,
    key_first: bool = False,
    normalize: bool = True,
    update: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Advance `state` in place through each request's tokens, and return their outputs, shaped like `v`.

    `q` and `k` are `[batch, tokens, key_heads, K]`, and `v` is `[batch, tokens, heads, V]`. `state` is
    `[batch, heads, V, K]`, or `[batch, heads, K, V]` with `key_first`. A token decays it by
    `exp(-exp(A_log) * softplus(a + dt_bias))` and writes with the strength `sigmoid(b)`, where `a` and `b` are
    `[batch, tokens, heads]`, and `A_log` and `dt_bias` are `[heads]`.

    With `slots [batch]`, `state` is a pool. A negative slot is padding: its output is zero and it writes no state.
    The last state goes back to its slot, or to `write_slots [batch]`; `write_slots [batch, tokens]` takes the state
    after each token. A negative write slot is skipped. `history [batch, tokens, heads, ...]` also gets the state after
    each token, and `update=False` leaves `state` as it was.
    """
    return checked_step(
        _NAMES, q, k, v, state, a, b, A_log, dt_bias, slots, write_slots, history, scale, key_first, normalize, update,
        out,
    )  # fmt: skip
