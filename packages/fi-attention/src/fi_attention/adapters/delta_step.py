"""FlashInfer's three names for the gated delta rule's step. Each returns the output and the state that it was given."""

from torch import Tensor

from fi_attention.delta_step.operator import Names, checked_step
from fi_core import public
from fi_core.checks import INDICES, check_tensor

__all__ = ["gated_delta_rule_decode", "gated_delta_rule_decode_pretranspose", "gated_delta_rule_mtp"]

_DIRECT = Names("state", "initial_state_indices", "output_state_indices", "intermediate_states_buffer", "output")
_POOL = _DIRECT._replace(state="initial_state")
_POOL_BY_TOKEN = _POOL._replace(write_slots="ssm_state_indices")


@public
def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,  # noqa: N803
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`gated_delta_step` on a `[batch, heads, K, V]` state."""
    output = checked_step(
        _DIRECT, q, k, v, state, a, b, A_log, dt_bias, None, None, None, scale, True, use_qk_l2norm, True, output
    )
    return output, state


@public
def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,  # noqa: N803
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`gated_delta_step` on a `[batch, heads, V, K]` state, or on the pool `initial_state` with its indices."""
    if state is not None and initial_state is None and initial_state_indices is None:
        names = _DIRECT
    elif state is None and initial_state is not None and initial_state_indices is not None:
        names, state = _POOL, initial_state
    else:
        forms = dict(state=state, initial_state=initial_state, initial_state_indices=initial_state_indices)
        given = " and ".join(name for name, value in forms.items() if value is not None) or "no state"
        raise ValueError(f"got {given}, but needs either state, or initial_state and initial_state_indices")
    if output_state_indices is not None:
        check_tensor("output_state_indices", output_state_indices, INDICES, 1)
    output = checked_step(
        names, q, k, v, state, a, b, A_log, dt_bias, initial_state_indices, output_state_indices,
        intermediate_states_buffer, scale, False, use_qk_l2norm, not disable_state_update, output,
    )  # fmt: skip
    return output, state


@public
def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,  # noqa: N803
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`gated_delta_step` for draft tokens. The pool is left unchanged unless `disable_state_update` is False."""
    check_tensor("initial_state_indices", initial_state_indices, INDICES)
    names, write_slots, rank = _POOL, output_state_indices, 1
    if ssm_state_indices is not None:
        if output_state_indices is not None:
            raise ValueError("got ssm_state_indices and output_state_indices, but needs at most one of them")
        names, write_slots, rank = _POOL_BY_TOKEN, ssm_state_indices, 2
    if write_slots is not None:
        check_tensor(names.write_slots, write_slots, INDICES, rank)
    update = disable_state_update is not None and not disable_state_update
    output = checked_step(
        names, q, k, v, initial_state, a, b, A_log, dt_bias, initial_state_indices, write_slots,
        intermediate_states_buffer, scale, False, use_qk_l2norm, update, output,
    )  # fmt: skip
    return output, initial_state
