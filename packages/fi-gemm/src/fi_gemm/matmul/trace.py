"""Templates of the products. Only fi-trace loads this."""

from functools import partial
from typing import Any

import torch

from fi_core.formats import BYTE_SCALE_FORMATS, FP4_FORMATS
from fi_trace import Const, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "M": Var("Rows of A, in each of its matrices."),
    "G": Var("Groups."),
    "len_indptr": Var("One more than the groups."),
    "W": Const("Matrices in B.", "w"),
    "N": Const("Rows of B.", "n"),
    "K": Const("Elements in a row of A or B.", "k"),
    "half_N": Const("Gated outputs.", ""),
    "half_K": Const("Bytes in a row of FP4 values.", ""),
    "blocks": Const("Blocks of 128 bytes in a row of B.", ""),
    "block": Const("Stored elements in such a block.", ""),
    "A_scale_rows": Var("Rows of the scales of A, with any padding."),
    "A_scale_columns": Const("Scales in such a row.", ""),
    "B_scale_rows": Const("Rows of the scales of B, with any padding.", ""),
    "B_scale_columns": Const("Scales in such a row.", ""),
    "one": Const("A factor that serves every index.", ""),
}
_FP8, _BYTES = "float8_e4m3fn", "uint8"


def _scales(key: str, side: str, groups: list[str], given: dict[str, Any]) -> dict[str, Tensor]:
    scales, format = given[f"{side}_scales"], given[f"{side}_format"]
    if scales is None:
        return {}
    axes = [*groups[: scales.ndim - 2], f"{key}_scale_rows", f"{key}_scale_columns"]
    dtype = _BYTES if format in BYTE_SCALE_FORMATS else "float32"
    # Random bytes would be scales of 2^-127 and up, or NaN.
    about = f"The block scales of {key}."
    return {f"{key}_scale": Tensor(axes, param=f"{side}_scales", dtype=dtype, save=dtype == _BYTES, description=about)}


def _product(x: torch.Tensor, w: torch.Tensor, **given: Any) -> TraceTemplate:
    x_format, w_format, x_factor, w_factor = (given[name] for name in ("x_format", "w_format", "x_factor", "w_factor"))
    is_ragged, is_counted, has_ids = (given[name] is not None for name in ("indptr", "counts", "weight_ids"))
    is_listed = is_ragged or is_counted or has_ids
    x_groups = ["G"] if x.ndim == 3 else []
    w_groups = ["W"] if is_listed else x_groups
    is_blocked = w.ndim > len(w_groups) + 2
    out_axes = [*x_groups, "M", "half_N" if given["activation"] else "N"]

    def depth(format: str | None) -> str:
        return "half_K" if format in FP4_FORMATS else "K"

    def usual_dtype(format: str | None) -> str | None:
        """The canonical definition is in fp16."""
        if format is None:
            return "float16" if x.dtype is torch.float16 and w_format is None else None
        return _BYTES if format in FP4_FORMATS else _FP8

    factor = partial(Tensor, dtype="float32", optional=True, save=True)
    table = partial(Tensor, ["G"], optional=True)
    x_factors = ["one" if x_factor is None or len(x_factor) == 1 else "G"]
    is_by_matrix, is_by_row = (w_factor is not None and w_factor.shape[axis] != 1 for axis in (0, 1))
    w_factors = [w_groups[0] if is_by_matrix else "one", "N" if is_by_row else "one"]
    w_axes = [*w_groups, *(["blocks", "N", "block"] if is_blocked else ["N", depth(w_format)])]
    inputs = {
        "A": Tensor([*x_groups, "M", depth(x_format)], param="x", dtype=usual_dtype(x_format), description="The rows."),
        "B": Tensor(w_axes, param="w", dtype=usual_dtype(w_format), description="The weights."),
        **_scales("A", "x", x_groups, given),
        **_scales("B", "w", w_groups, given),
        "A_factor": factor(x_factors, param="x_factor", description="Multiplies A."),
        "B_factor": factor(w_factors, param="w_factor", description="Multiplies B."),
        "bias": Tensor([*w_groups, "N"], optional=True, description="Added before any activation."),
        "indptr": Tensor(["len_indptr"], optional=True, description="Where each group's rows begin."),
        "counts": table(description="How many rows of each matrix count."),
        "weight_ids": table(description="Which matrix of B each group uses."),
    }
    if is_listed:
        dtype = str(given["out"].dtype).removeprefix("torch.")
        inputs["C_before"] = Tensor(out_axes, param="out", dtype=dtype, description="Kept where no group has rows.")
    forms = {
        "bf16": w_format is None and x.dtype is torch.bfloat16,
        "blocked": is_blocked,
        "A_folded": bool(x_groups) and "A_scale" in inputs and given["x_scales"].ndim == 2,
        "B_folded": bool(w_groups) and "B_scale" in inputs and given["w_scales"].ndim == 2,
        "A_by_group": x_factors == ["G"],
        "B_by_matrix": is_by_matrix,
        "B_by_row": is_by_row,
    }
    kind = "grouped_gemm" if is_listed else "batched_gemm" if x_groups else "gemm"
    return TraceTemplate(
        "gemm",
        _axes(x, x_format, is_var=forms["B_folded"] and not is_listed),
        inputs,
        {
            "C": Tensor(
                out_axes, param="out", dtype_from="out_dtype" if given["out_dtype"] else "A", description="A @ B.T."
            )
        },
        name_prefix="_".join([kind, *([x_format or "plain", "by", w_format] if w_format else [])]),
        name_suffixes=[form for form, holds in forms.items() if holds],
        defaults={"batch_invariant": False, "out_dtype": torch.bfloat16 if x_format else None},
        fixed={"x_format": x_format, "w_format": w_format, "w_constant": False, "w_fits_fp16": False},
        constraints=["len_indptr == G + 1", "N == 2 * half_N", "K == 2 * half_K", "M >= indptr[-1].item()"],
        tags=[f"quantization:{format}" for format in dict.fromkeys((x_format, w_format)) if format],
        description="A matrix product, summed in fp32.",
    )


def _axes(x: torch.Tensor, format: str | None, is_var: bool) -> dict[str, Var | Const]:
    """No tensor has K as an axis if both are FP4. `is_var`: the scales of B grow with the groups."""
    depth = x.shape[-1] * (2 if format in FP4_FORMATS else 1)
    axes = _AXES | {"K": Const(_AXES["K"].description, "k", depth)}
    return axes | ({"B_scale_rows": Var(_AXES["B_scale_rows"].description)} if is_var else {})


TEMPLATES = {"matmul": _product, "grouped_matmul": _product}
