"""Templates of the norms. Only fi-trace loads this."""

from functools import partial
from typing import Any

import torch

from fi_trace import Const, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "batch_size": Var("Tokens."),
    "num_heads": Var("Rows of one token."),
    "hidden_size": Const("The width that is normalised.", "h"),
}


def _norm(input: torch.Tensor, *, fused: bool, **_: Any) -> TraceTemplate:
    rows = partial(Tensor, ["batch_size", *["num_heads"] * (input.ndim - 2), "hidden_size"])
    inputs = {"hidden_states": rows(param="input", description="The activations.")}
    outputs = {"output": rows(param="input" if fused else "out", dtype_from="input", description="The scaled norm.")}
    if fused:
        inputs["residual"] = rows(description="Added to the activations, without rounding.")
        outputs["new_residual"] = rows(
            param="residual", dtype_from="residual", in_canonical=False, description="The sum."
        )
    inputs["weight"] = Tensor(["hidden_size"], description="The scale of each feature.")
    return TraceTemplate(
        "rmsnorm",
        _AXES,
        inputs,
        outputs,
        name_prefix="fused_add_rmsnorm" if fused else "rmsnorm",
        name_suffixes=["3d"] if input.ndim == 3 else [],
        defaults={"eps": 1e-5 if input.shape[-1] == 4096 else 1e-6},  # as in the canonical definitions
        description="RMS norm after a residual add." if fused else "RMS norm.",
    )


TEMPLATES = {"rmsnorm": partial(_norm, fused=False), "fused_add_rmsnorm": partial(_norm, fused=True)}
