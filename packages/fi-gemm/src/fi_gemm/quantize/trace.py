"""Templates of the quantisers and the rearrangements. Only fi-trace loads this."""

from typing import Any

import torch

from fi_core.formats import BYTE_SCALE_FORMATS, FP4_FORMATS
from fi_trace import Const, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "groups": Var("Matrices."),
    "rows": Var("Rows of a matrix."),
    "width": Const("Elements of a row.", "k"),
    "data_width": Const("Bytes of a quantised row.", ""),
    "scale_columns": Const("Blocks of a row, with any padding.", ""),
}
_SCALE_ROWS = "Rows of scales, with any padding."


def _outer(tensor: torch.Tensor) -> list[str]:
    return ["groups"] * (tensor.ndim == 3)


def _data_dtype(format: str) -> str:
    return "uint8" if format in FP4_FORMATS else "float8_e4m3fn"


def _scales(scales: torch.Tensor | None, format: str, layout: str) -> dict[str, Tensor]:
    if scales is None:
        return {}
    rows = "rows" if layout == "linear" and format != "fp8_128x128" else "scale_rows"
    dtype = "uint8" if format in BYTE_SCALE_FORMATS else "float32"
    return {"scales": Tensor([*_outer(scales), rows, "scale_columns"], dtype=dtype, description="The blocks' scales.")}


def _quantize(x: torch.Tensor, scales: torch.Tensor | None, format: str, layout: str, **_: Any) -> TraceTemplate:
    rows = [*_outer(x), "rows"]
    one_or_each: dict[str, Any] = dict(dim_names=["num_global_scales"], dtype="float32", optional=True)
    return TraceTemplate(
        "quantize",
        # No input has the padded rows as a dimension, so the format makes them a constant.
        {**_AXES, "scale_rows": Const(_SCALE_ROWS, "m"), "num_global_scales": Var("One, or one for each matrix.")},
        {
            "x": Tensor([*rows, "width"], description="The values; if gated, each row's gate and then its value."),
            "global_scale": Tensor(**one_or_each, save=True, description="What multiplies x, or its inverse."),
            "counts": Tensor(["groups"], optional=True, description="Rows of each matrix. The rest count as zeros."),
        },
        {
            "data": Tensor([*rows, "data_width"], dtype_from="dtype", description="The codes."),
            **_scales(scales, format, layout),
            "factor": Tensor(**one_or_each, description="What multiplies the dequantised values."),
        },
        name_prefix=f"quantize_{format}",
        name_suffixes=["3d"] * (x.ndim == 3),
        defaults=dict(
            format=format,
            layout="linear",
            dtype=getattr(torch, _data_dtype(format)),
            alignment=1,
            is_inverse=False,
            is_gated=False,
        ),
        description="Quantises rows in blocks.",
    )


def _dequantize(data: torch.Tensor, scales: torch.Tensor | None, format: str, layout: str, **_: Any) -> TraceTemplate:
    rows = [*_outer(data), "rows"]
    factor_axes = {"factor_groups": Var("One, or the matrices."), "factor_rows": Var("One, or a matrix's rows.")}
    is_folded = scales is not None and scales.ndim < data.ndim
    return TraceTemplate(
        "quantize",
        {**_AXES, "scale_rows": Var(_SCALE_ROWS), **factor_axes},
        {
            "data": Tensor([*rows, "data_width"], dtype=_data_dtype(format), description="The codes."),
            **_scales(scales, format, layout),
            "factor": Tensor([*factor_axes], dtype="float32", optional=True, description="Multiplies the values."),
        },
        {"output": Tensor([*rows, "width"], param="out", dtype_from="dtype", description="The values.")},
        name_prefix=f"dequantize_{format}",
        name_suffixes=["3d"] * (data.ndim == 3) + ["folded"] * is_folded,
        defaults=dict(format=format, layout="linear", dtype=torch.float32),
        description="Multiplies codes by their scales.",
    )


def _rearrange(layout: str, **_: Any) -> TraceTemplate:
    shape = ["rows", "width"] if layout == "linear" else ["scale_rows", "scale_columns"]
    return TraceTemplate(
        "rearrange",
        {**_AXES, "scale_rows": Const(_SCALE_ROWS, "m")},
        {"x": Tensor(["groups", "rows", "width"], dtype="uint8", description="Weights or scales, as bits.")},
        {"output": Tensor(["groups", *shape], param="out", dtype_from="x", description="The same bits, moved.")},
        defaults=dict(layout="linear"),
        description="Reorders each matrix's rows, then lays it out.",
    )


TEMPLATES = {"quantize": _quantize, "dequantize": _dequantize, "rearrange": _rearrange}
