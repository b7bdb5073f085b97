"""The templates of the gated delta rule's prefill. Only fi-trace loads this."""

from typing import Any

import torch

from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "total_seq_len": Var("Tokens of all sequences."),
    "num_seqs": Var("Sequences."),
    "num_q_heads": Const("Query heads.", "qk"),
    "num_k_heads": Const("Key heads.", ""),
    "num_v_heads": Const("Value heads.", "v"),
    "head_size": Const("Features of a query or a key, and by default of a value.", "d"),
    "value_size": Const("Features of a value.", "dv"),
    "len_cu_seqlens": Var("One more than there are sequences."),
    "pool_size": Var("Slots of the pool that is read."),
    "output_pool_size": Var("Slots of the pool that is written."),
    "num_checkpoints": Var("Slots for checkpoints."),
    "len_checkpoint_starts": Var("As many as there are sequences, or one more."),
    "num_checkpoint_rows": Var("Checkpoints that have a slot or are skipped."),
}


def _indices(axis: str, description: str, param: str | None = None) -> Tensor:
    return Tensor([axis], param=param, dtype="int32", optional=True, description=description)


def _prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **given: Any) -> TraceTemplate:
    has = {name for name, value in given.items() if value is not None}
    heads = "num_q_heads" if q.shape[1] > v.shape[1] else "num_v_heads"
    value_size = "head_size" if v.shape[2] == q.shape[2] else "value_size"
    state, gates = [heads, value_size, "head_size"], ["total_seq_len", heads]
    suffixes = ["k_last", *[f"k{k.shape[1]}"] * (k.shape[1] != q.shape[1])]

    inputs: dict[str, Tensor | Scalar] = {
        "q": Tensor(["total_seq_len", "num_q_heads", "head_size"], description="The queries."),
        "k": Tensor(["total_seq_len", "num_k_heads", "head_size"], description="The keys."),
        "v": Tensor(["total_seq_len", "num_v_heads", value_size], description="The values."),
    }
    if "initial_state" in has:
        first = ["pool_size" if "slots" in has else "num_seqs", *state]
        inputs["state"] = Tensor(first, param="initial_state", dtype="float32", description="Each is value by key.")
    else:
        suffixes.append("from_zero")
    if "A_log" in has:
        inputs |= {
            "A_log": Tensor([heads], dtype="float32", description="The logarithm of each head's rate of decay."),
            "a": Tensor(gates, param="g", description="The decay is exp(-exp(A_log) * softplus(a + dt_bias))."),
            "dt_bias": Tensor([heads], dtype="float32", description="Added to a."),
            "b": Tensor(gates, param="beta", description="A token writes with the strength sigmoid(b)."),
        }
    else:
        bounded = dict[str, Any](dtype="float32", optional=True, save=True)  # random gates would make the state explode
        suffixes += ["ungated"] * has.isdisjoint({"g", "beta"})
        inputs |= {
            "g": Tensor(gates, description="What a token multiplies the state by.", **bounded),
            "beta": Tensor(gates, description="The strength of a token's write.", **bounded),
        }
    inputs |= {
        "cu_seqlens": Tensor(["len_cu_seqlens"], dtype="int64", description="Where each sequence starts, and the end."),
        "scale": Scalar(description="Multiplies the output."),
        "slots": _indices("num_seqs", "Each sequence's slot, or -1."),
        "write_slots": _indices("num_seqs", "The slots to write instead; -1 or an empty sequence writes none."),
        "checkpoint_starts": _indices("len_checkpoint_starts", "The row of each sequence's first checkpoint."),
        "checkpoint_slots": _indices("num_checkpoint_rows", "The slot of each row of checkpoints, or -1."),
    }

    outputs = {"output": Tensor([*gates, value_size], dtype_from="v", description="A token's state times its query.")}
    axes = dict(_AXES)
    if "final_state" in has:
        last = ["num_seqs", *state]
        outputs["new_state"] = Tensor(last, param="final_state", dtype_from="state_dtype", description="At the ends.")
        if "initial_state" not in has:  # no input has this axis
            axes["num_seqs"] = Const("Sequences.", "n")
    elif "final_pool" not in has:
        suffixes.append("no_new_state")
    for name, param, rows in ("pool", "final_pool", "output_pool_size"), ("saved", "checkpoints", "num_checkpoints"):
        if param in has:
            dims = [rows, *state]
            inputs[name] = Tensor(dims, param=param, dtype="float32", optional=True, description="Before the call.")
            outputs[f"new_{name}"] = Tensor(dims, param=param, dtype_from=name, description="After the call.")
    return TraceTemplate(
        "gdn",
        axes,
        inputs,
        outputs,
        name_prefix="gdn_prefill",
        name_suffixes=suffixes,
        defaults={"normalize": False, "checkpoint_every": 0, "state_dtype": torch.float32},
        constraints=["len_cu_seqlens == num_seqs + 1"],
        tags=["stage:prefill"],
        description="The gated delta rule: each token decays a state, and moves its key's value towards its own.",
    )


TEMPLATES = {"gated_delta_prefill": _prefill}
