"""The template of `selective_state_update`. Only fi-trace loads this."""

from typing import Any

import torch

from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "batch_size": Var("Sequences."),
    "seq_len": Var("Tokens of each sequence."),
    "total_tokens": Var("Tokens of all sequences, with padding."),
    "len_cu_seqlens": Var("One more than there are sequences."),
    "num_slots": Var("States in the pool."),
    "num_read_columns": Var("Slots that a sequence may start from."),
    "num_write_columns": Var("Slots that a sequence may write."),
    "num_buffer_rows": Var("Sequences that the buffer has room for."),
    "cache_steps": Var("Tokens that a row of the buffer has room for."),
    "nheads": Const("Heads.", "h"),
    "dim": Const("Features of a head.", "d"),
    "dstate": Const("State entries of a feature.", "s"),
    "ngroups": Const("Groups of heads that share B and C.", "g"),
}
_HEAD = ["nheads", "dim"]
_STATE = ["num_slots", *_HEAD, "dstate"]
_BUFFER = ["num_buffer_rows", "cache_steps", *_HEAD, "dstate"]


def _update(
    x: torch.Tensor,
    state_batch_indices: torch.Tensor | None,
    dst_state_batch_indices: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    per_head: bool,
    **_: Any,
) -> TraceTemplate:
    def optional(dims: list[str], description: str, **options: Any) -> Tensor:
        return Tensor(dims, optional=True, description=description, **options)

    shared = " Only each head's first value is read." if per_head else ""
    tokens = ["total_tokens"] if cu_seqlens is not None else ["batch_size", "seq_len"][: x.ndim - 2]
    reads, writes = (table is not None and table.ndim == 2 for table in (state_batch_indices, dst_state_batch_indices))
    forms = {"mtp": x.ndim == 4, "read2d": reads, "write2d": writes}
    buffer = "intermediate_states_buffer"
    # The optional inputs have short names, since each becomes a part of the definition's.
    inputs: dict[str, Tensor | Scalar] = {
        "state": Tensor(_STATE, description="The pool before the call."),
        "x": Tensor([*tokens, *_HEAD], description="The input."),
        "dt": Tensor([*tokens, *_HEAD], description=f"The time step.{shared}"),
        "A": Tensor(_STATE[1:], dtype="float32", description=f"The rate of decay, a negative number.{shared}"),
        "B": Tensor([*tokens, "ngroups", "dstate"], description="What the input is written along."),
        "C": Tensor([*tokens, "ngroups", "dstate"], description="What the output is read along."),
        "D": Tensor(_HEAD, description=f"The input's direct share in the output.{shared}"),
        "z": optional([*tokens, *_HEAD], "The output is multiplied by its SiLU."),
        "dt_bias": optional(_HEAD, f"Added to the time step.{shared}"),
        "slots": optional(
            ["batch_size", *["num_read_columns"] * reads], "The slots to read.", param="state_batch_indices"
        ),
        "dst": optional(
            ["batch_size", *["num_write_columns"] * writes], "The slots to write.", param="dst_state_batch_indices"
        ),
        "accepted": optional(["batch_size"], "The column to read, counted from 1.", param="num_accepted_tokens"),
        "cu_seqlens": optional(["len_cu_seqlens"], "Where each sequence's tokens begin."),
        "buffer": optional(_BUFFER, "The buffer before the call.", param=buffer),
        "rows": optional(["batch_size"], "Each sequence's row of the buffer.", param="intermediate_state_indices"),
        "pad_slot_id": Scalar("int64", description="The slot that marks padding."),
    }
    outputs = {
        "output": Tensor([*tokens, *_HEAD], param="out", dtype_from="x", description="The output."),
        "new_state": Tensor(_STATE, param="state", dtype_from="state", description="The pool after the call."),
        "steps": optional(_BUFFER, "The buffer, with the state after each token.", param=buffer, dtype_from="buffer"),
    }
    return TraceTemplate(
        "mamba",
        _AXES,
        inputs,
        outputs,
        name_prefix="selective_state_update",
        name_suffixes=[name for name, holds in forms.items() if holds],
        defaults={"dt_softplus": False, "disable_state_update": False, "per_head": True},
        constraints=["nheads % ngroups == 0", "len_cu_seqlens == batch_size + 1"],
        description="Advances Mamba states: state = state * exp(dt * A) + outer(dt * x, B), output = state C + D * x.",
    )


TEMPLATES = {"selective_state_update": _update}
