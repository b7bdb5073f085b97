"""Templates of the gated activations. Only fi-trace loads this."""

from typing import Any

import torch

from fi_trace import Const, Tensor, TraceTemplate, Var


def _silu_and_mul(input: torch.Tensor, **_: Any) -> TraceTemplate:
    rows = [f"dim{axis}" if axis else "batch_size" for axis in range(input.ndim - 1)]
    return TraceTemplate(
        "activation",
        {
            **dict.fromkeys(rows, Var("An axis of rows.")),
            "width": Const("Features of the output.", "d"),
            "input_width": Const("Features of the gate and of the value together.", ""),
        },
        {"input": Tensor([*rows, "input_width"], description="Each row's gate, then its value.")},
        {"output": Tensor([*rows, "width"], param="out", dtype_from="input", description="silu(gate) * value.")},
        name_prefix="silu_and_mul",
        name_suffixes=[] if input.ndim == 2 else [f"{input.ndim}d"],
        constraints=["input_width == 2 * width"],
        description="A SiLU gate.",
    )


TEMPLATES = {"silu_and_mul": _silu_and_mul}
