"""Templates of the gated activations. Only fi-trace loads this."""

from functools import partial
from typing import Any

import torch

from fi_trace import Const, Tensor, TraceTemplate, Var


def _gated(
    input: torch.Tensor, scales: torch.Tensor | None = None, activation: str = "silu", **_: Any
) -> TraceTemplate:
    rows = [f"dim{axis}" if axis else "batch_size" for axis in range(input.ndim - 1)]
    output = partial(
        Tensor, [*rows, "width"], param="out", description=f"{activation.replace('_', ' ')}(gate) * value."
    )
    if scales is None:
        outputs = {"output": output(dtype_from="input")}
    else:
        outputs = {
            "output": output(dtype="float8_e4m3fn"),
            "scales": Tensor([*rows, "blocks"], dtype="float32", description="The scale of each 128 outputs."),
        }
    return TraceTemplate(
        "activation",
        {
            **dict.fromkeys(rows, Var("An axis of rows.")),
            "width": Const("Features of the output.", "d"),
            "input_width": Const("Features of the gate and of the value together.", ""),
            "blocks": Const("Blocks of a row of the output.", ""),
        },
        {"input": Tensor([*rows, "input_width"], description="Each row's gate, then its value.")},
        outputs,
        name_prefix=f"{activation}_and_mul" + "_fp8_1x128" * (scales is not None),
        name_suffixes=[] if input.ndim == 2 else [f"{input.ndim}d"],
        defaults=dict(activation=activation, format=None if scales is None else "fp8_1x128"),
        constraints=["input_width == 2 * width"],
        description="A SiLU gate." if activation == "silu" else "A GELU gate.",
    )


TEMPLATES = {"silu_and_mul": _gated, "gated_activation": _gated}
