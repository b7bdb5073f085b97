"""The templates of the gated delta rule's step. Only fi-trace loads this."""

from typing import Any

import torch

from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "batch_size": Var("Requests."),
    "seq_len": Var("Tokens of each request."),
    "num_q_heads": Const("Query heads.", "qk"),
    "num_k_heads": Const("Key heads, as many as query heads.", ""),
    "num_v_heads": Const("Value heads, each with a state.", "v"),
    "head_size": Const("Features of a query or a key, and by default of a value.", "d"),
    "value_size": Const("Features of a value.", "dv"),
    "pool_size": Var("Slots of the pool."),
    "buffer_size": Var("Requests that the buffer has room for."),
    "cache_steps": Var("Tokens that the buffer has room for."),
}
_TOKENS = ["batch_size", "seq_len"]


def _step(
    q: torch.Tensor,
    v: torch.Tensor,
    slots: torch.Tensor | None,
    write_slots: torch.Tensor | None,
    history: torch.Tensor | None,
    key_first: bool,
    **_: Any,
) -> TraceTemplate:
    is_decode, is_pool = q.shape[1] == 1, slots is not None
    value_size = "head_size" if v.shape[3] == q.shape[3] else "value_size"
    matrices = ["num_v_heads", *(("head_size", value_size) if key_first else (value_size, "head_size"))]
    values, gates = [*_TOKENS, "num_v_heads", value_size], [*_TOKENS, "num_v_heads"]
    state, states = "initial_state" if is_pool else "state", ["pool_size" if is_pool else "batch_size", *matrices]
    layout = "key by value" if key_first else "value by key"
    suffixes = ["k_first" if key_first else "k_last"]
    if is_pool == is_decode:
        suffixes.append("pool" if is_pool else "direct")

    inputs: dict[str, Tensor | Scalar] = {
        "q": Tensor([*_TOKENS, "num_q_heads", "head_size"], description="The queries."),
        "k": Tensor([*_TOKENS, "num_k_heads", "head_size"], description="The keys."),
        "v": Tensor(values, description="The values."),
        state: Tensor(states, param="state", dtype="float32", description=f"The states, each {layout}."),
    }
    if is_pool:
        inputs["initial_state_indices"] = Tensor(
            ["batch_size"], param="slots", dtype="int32", description="The slots to read; negative for padding."
        )
    inputs |= {
        "A_log": Tensor(["num_v_heads"], dtype="float32", description="The logarithm of each head's rate of decay."),
        "a": Tensor(gates, description="A token decays the state by exp(-exp(A_log) * softplus(a + dt_bias))."),
        "dt_bias": Tensor(["num_v_heads"], dtype="float32", description="Added to a."),
        "b": Tensor(gates, description="A token writes with the strength sigmoid(b)."),
        "scale": Scalar(description="Multiplies the output."),
    }
    outputs = {
        "output": Tensor(values, param="out", dtype_from="v", description="The state after a token, times its query."),
        "new_state" if is_decode else "final_state": Tensor(
            states, param="state", dtype_from=state, description="The states after the call."
        ),
    }
    if write_slots is not None:
        inputs["output_state_indices" if write_slots.ndim == 1 else "ssm_state_indices"] = Tensor(
            _TOKENS[: write_slots.ndim],
            param="write_slots",
            dtype="int32",
            optional=True,
            description="The slots to write; a negative one is skipped.",
        )
    if history is not None:
        buffer, room = "intermediate_states_buffer", ["buffer_size", "cache_steps", *matrices]
        inputs[buffer] = Tensor(room, param="history", dtype="float32", description="The buffer before the call.")
        outputs["intermediate_states"] = Tensor(
            room, param="history", dtype_from=buffer, description="The state after each token of each request."
        )
        suffixes.append("history")
    return TraceTemplate(
        "gdn",
        {**_AXES, "seq_len": Const("One token for each request.", "")} if is_decode else _AXES,
        inputs,
        outputs,
        name_prefix="gdn_decode" if is_decode else "gdn_mtp",
        name_suffixes=suffixes,
        defaults={"normalize": True, "update": is_decode},
        fixed={"key_first": key_first},
        constraints=["num_k_heads == num_q_heads", "num_v_heads % num_q_heads == 0"],
        tags=["stage:decode" if is_decode else "stage:mtp"],
        description="The gated delta rule: each token decays a state, and moves its key's value towards its own.",
    )


TEMPLATES = {"gated_delta_step": _step}
