"""Templates of the norms. Only fi-trace loads this."""

from functools import partial
from typing import Any

import torch

from fi_core.formats import BLOCK_SIZES, FP4_FORMATS
from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "batch_size": Var("Tokens."),
    "num_heads": Var("Rows of one token."),
    "hidden_size": Const("The width that is normalised.", "h"),
}


def _outer(input: torch.Tensor) -> list[str]:
    return ["batch_size", *["num_heads"] * (input.ndim - 2)]


def _plain(input: torch.Tensor, *, fused: bool, **_: Any) -> TraceTemplate:
    rows = partial(Tensor, [*_outer(input), "hidden_size"])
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


def _results(outer: list[str], format: str | None, layout: str | None) -> dict[str, Tensor]:
    if format is None:
        return {"output": Tensor([*outer, "hidden_size"], param="out", dtype_from="input", description="The norm.")}
    results = {"output": Tensor([*outer, "data_width"], param="out", dtype_from="dtype", description="The codes.")}
    if layout:
        results["scales"] = Tensor(
            [*(outer if layout == "linear" else ["scale_rows"]), "scale_columns"],
            dtype="uint8" if format in FP4_FORMATS else "float32",
            description="The blocks' scales.",
        )
    return results


def _norm(
    input: torch.Tensor,
    residual: torch.Tensor | None,
    kind: str,
    activation: str | None,
    format: str | None,
    layout: str | None,
    **_: Any,
) -> TraceTemplate:
    rows, features = partial(Tensor, [*_outer(input), "hidden_size"]), partial(Tensor, ["hidden_size"])
    inputs: dict[str, Tensor | Scalar] = {"hidden_states": rows(param="input", description="The activations.")}
    outputs = _results(_outer(input), format, layout)
    if residual is not None:
        inputs["residual"] = rows(description="Added to the activations, without rounding.")
        outputs["new_residual"] = rows(param="residual", dtype_from="residual", description="The sum.")
    # LayerNorm's parameters are usually fp32.
    inputs["weight"] = features(dtype="float32" if kind == "layer" else None, description="The scale of each feature.")
    if kind == "layer":
        inputs["bias"] = features(dtype="float32", description="Added to each feature.")
    inputs["scale"] = Tensor(
        ["one"], dtype="float32", optional=True, save=True, description="Divides FP8 values, or multiplies FP4 values."
    )
    inputs["scale_value"] = Scalar(optional=True, description="Divides FP8 values.")
    family = "layernorm" if kind == "layer" else "rmsnorm"
    words = [kind == "gemma" and "gemma", residual is not None and "fused_add", family, activation, format]
    return TraceTemplate(
        family,
        {
            **_AXES,
            "data_width": Const("Bytes of a quantised row.", ""),
            "scale_rows": Const("Rows of tiled scales, with their padding.", "m"),  # no input has it as a dimension
            "scale_columns": Const("Blocks of a row, with any padding.", ""),
            "one": Const("One value for the whole tensor.", ""),
        },
        inputs,
        outputs,
        name_prefix="_".join(word for word in words if word),
        name_suffixes=["3d"] if input.ndim == 3 else [],
        defaults=dict(
            eps=1e-6,
            kind=kind,
            activation=activation,
            format=format,
            dtype=format and (torch.uint8 if format in FP4_FORMATS else torch.float8_e4m3fn),
            block_size=BLOCK_SIZES.get(format or ""),
            layout=layout and "linear",
        ),
        description="A norm, with any residual add before it, and any SiLU and quantisation after it.",
    )


TEMPLATES = {
    "rmsnorm": partial(_plain, fused=False),
    "fused_add_rmsnorm": partial(_plain, fused=True),
    "norm": _norm,
    "add_norm": _norm,
}
