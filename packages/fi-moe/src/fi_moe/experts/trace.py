"""The template of the experts. Only fi-trace loads this."""

from functools import partial
from typing import Any

import torch

from fi_core.formats import BYTE_SCALE_FORMATS, FP4_FORMATS
from fi_core.testing import error_ratio
from fi_moe.experts.reference import inner_formats
from fi_moe.routing import trace as routing
from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_LABELS = {"fp8": "fp8_per_tensor", "fp8_128x128": "fp8_block_scale", "bfloat16": "bf16", "float16": "fp16"}
_EXPERTS = "num_local_experts"
_unnamed = partial(Const, abbrev="")
_AXES: dict[str, Var | Const] = {
    "gemm1_out_size": _unnamed("Rows of an expert's first matrix."),
    "num_hidden_blocks": _unnamed("Blocks of 128 in the hidden size."),
    "num_intermediate_blocks": _unnamed("Blocks of 128 in the intermediate size."),
    "num_gemm1_out_blocks": _unnamed("Blocks of 128 in the rows of the first matrix."),
    "half_hidden_size": _unnamed("Bytes in a hidden row of FP4 values."),
    "half_intermediate_size": _unnamed("Bytes in an intermediate row of FP4 values."),
    "gemm1_blocks": _unnamed("Blocks of 128 bytes in a row of the first matrix."),
    "gemm2_blocks": _unnamed("Blocks of 128 bytes in a row of the second matrix."),
    "block": _unnamed("Stored elements in such a block."),
    "num_slots": Var("Slots of all tokens together."),
    "hidden_scale_rows": Var("Rows of the hidden states' scales, with their padding."),
    **{f"{x}_scale_columns": _unnamed("Scales in a row, with any padding.") for x in ("hidden", "gemm1", "gemm2")},
    **{f"{x}_scale_rows": _unnamed("Rows of scales, with any padding.") for x in ("gemm1", "gemm2")},
    "one": _unnamed("A number that serves every index."),
}
_BLOCKS = {
    "gemm1_out_size": "num_gemm1_out_blocks",
    "hidden_size": "num_hidden_blocks",
    "intermediate_size": "num_intermediate_blocks",
}
_NUMBERS = {
    "alpha": "The slope of the gate's sigmoid.",
    "beta": "Added to the up half.",
    "limit": "Clamps both halves.",
    "gate_factor": "Multiplies the clamped gate.",
    "mid_factor": "Multiplies the activation.",
    "out_factor": "Multiplies an expert's result.",
}
_CONSTRAINTS = [
    "num_slots == seq_len * top_k",
    "hidden_size == 2 * half_hidden_size",
    "intermediate_size == 2 * half_intermediate_size",
    *(f"{blocks} == -(-{size} // 128)" for size, blocks in _BLOCKS.items()),
]
_factor = partial(Tensor, dtype="float32", optional=True, save=True)
_byte_scales = partial(Tensor, dtype="uint8", save=True)  # random bytes would be NaN, or scales of 2^-127 and up


def _dtype(format: str | None, tensor: torch.Tensor) -> str:
    if format is None:
        return str(tensor.dtype).removeprefix("torch.")
    return "uint8" if format in FP4_FORMATS else "float8_e4m3fn"


def _stored(axis: str, format: str | None) -> str:
    return f"half_{axis}" if format in FP4_FORMATS else axis


def _hidden(given: dict[str, Any]) -> dict[str, Tensor]:
    format, is_plain = given["hidden_format"], given["hidden_format"] is None and given["w_format"] is not None
    dtype, axes = "bfloat16" if is_plain else _dtype(format, given["w1"]), ["seq_len", _stored("hidden_size", format)]
    inputs = {"hidden_states": Tensor(axes, param="hidden", dtype=dtype, description="A row for each token.")}
    scales = dict[str, Any](param="hidden_scales", description="The block scales of hidden_states.")
    if format in BYTE_SCALE_FORMATS:
        rows = "hidden_scale_rows" if given["hidden_layout"] else "seq_len"
        inputs["hidden_states_scale"] = _byte_scales([rows, "hidden_scale_columns"], **scales)
    elif given["hidden_scales"] is not None:
        axes = ["num_hidden_blocks", "seq_len"]
        inputs["hidden_states_scale"] = Tensor(axes, transpose=(0, 1), dtype="float32", **scales)
    return inputs | {"hidden_factor": _factor(["one"], description="Multiplies hidden_states.")}


def _matrix(n: int, rows: str, depth: str, given: dict[str, Any], forms: dict[str, bool]) -> dict[str, Tensor]:
    """The inputs of product `n`. Adds to `forms` what their axes depend on."""
    key, format = f"gemm{n}", given["w_format"]
    w, scales, factor = (given[f"w{n}{part}"] for part in ("", "_scales", "_factor"))
    is_blocked = forms[f"blocked{n}"] = w.ndim == 4
    axes = [_EXPERTS, f"{key}_blocks", rows, "block"] if is_blocked else [_EXPERTS, rows, _stored(depth, format)]
    about = f"Each expert's {'first' if n == 1 else 'second'} matrix."
    inputs = {f"{key}_weights": Tensor(axes, param=f"w{n}", dtype=_dtype(format, given["w1"]), description=about)}
    options = dict[str, Any](param=f"w{n}_scales", description=f"The block scales of {key}_weights.")
    if format in BYTE_SCALE_FORMATS:
        is_folded = forms[f"folded{n}"] = scales.ndim == 2
        axes = [_EXPERTS, f"{key}_scale_rows", f"{key}_scale_columns"][is_folded:]
        inputs[f"{key}_weights_scale"] = _byte_scales(axes, **options)
    elif scales is not None:
        axes = [_EXPERTS, _BLOCKS[rows] if format == "fp8_128x128" else rows, _BLOCKS[depth]]
        inputs[f"{key}_weights_scale"] = Tensor(axes, dtype="float32", **options)
    if factor is not None:
        is_shared, is_by_row = forms[f"shared{n}"], forms[f"by_row{n}"] = len(factor) == 1, factor.shape[1] != 1
        axes = ["one" if is_shared else _EXPERTS, rows if is_by_row else "one"]
        inputs[f"w{n}_factor"] = _factor(axes, description=f"Multiplies {key}_weights.")
    return inputs | {f"b{n}": Tensor([_EXPERTS, rows], optional=True, description="Added to the product.")}


def _judge_after_fp8(actual: torch.Tensor, exact: torch.Tensor, given: object) -> float:
    """Between the products a value near a tie may round to either FP8 code, so assume that rounding's typical error."""
    return error_ratio(actual, exact, exact.float() * (1 + torch.finfo(torch.float8_e4m3fn).eps / 4))


def template(
    given: dict[str, Any],
    label: str,
    routing_inputs: tuple[dict[str, Tensor], dict[str, Scalar]],
    routing_outputs: dict[str, Tensor],
    forms: dict[str, bool],
    fixed: dict[str, Any],
) -> TraceTemplate:
    """Experts with the routing that `label` names. A form that holds becomes a suffix of the name."""
    format, hidden_format = given["w_format"], given["hidden_format"]
    inputs: dict[str, Tensor | Scalar] = {
        **routing_inputs[0],
        **_hidden(given),
        **_matrix(1, "gemm1_out_size", "hidden_size", given, forms),
        **_matrix(2, "hidden_size", "intermediate_size", given, forms),
    }
    for name, about in _NUMBERS.items():
        is_shared = forms[f"one_{name}"] = given[name] is not None and len(given[name]) == 1
        inputs[name] = _factor(["one" if is_shared else _EXPERTS], description=about)
    inputs["local_expert_offset"] = Scalar("int32", param="first_expert", description="The id of the first expert.")

    output = partial(Tensor, param="out", dtype_from="out_dtype")
    outputs = {"output": output(["seq_len", "hidden_size"], description="The weighted sum of a token's local experts.")}
    if given["slot_rows"] is not None:
        rows, dtype = ["num_slots", "hidden_size"], _dtype(None, given["out"])
        inputs["buffer"] = Tensor(rows, param="out", dtype=dtype, description="Only its shape counts.")
        outputs = {
            "rows": output(rows, description="Unweighted results, by expert. Some are unused."),
            "slot_rows": Tensor(routing.SLOTS, dtype="int32", optional=True, description="Each slot's row, or -1."),
        }
    outputs |= routing_outputs

    halves = 1 if given["activation"] == "relu2" else 2
    axes = routing.AXES | {
        _EXPERTS: Const("Experts on this rank.", "e"),
        "hidden_size": Const("Elements of a token.", "h", given["w2"].shape[-2]),
        "intermediate_size": Const("Elements between the two products.", "i", given["w1"].shape[-2] // halves),
    }
    if not any("top_k" in x.dim_names for x in (*routing_inputs[0].values(), *outputs.values())):
        axes["top_k"] = Var()  # left out, as in the canonical definitions, where a Const would take the argument
    kind = format or _dtype(None, given["w1"])
    usual_hidden = {"fp8": "fp8", "fp8_128x128": "fp8_1x128", "fp8_1x128": "fp8_1x128"}.get(format)
    has_fp8_between = inner_formats(hidden_format, format)[1] is not None
    forms[f"hidden_{hidden_format or 'plain'}"] = hidden_format != usual_hidden
    return TraceTemplate(
        "moe",
        axes | _AXES,
        inputs | routing_inputs[1],
        outputs,
        name_prefix=f"moe_{_LABELS.get(kind, kind)}_{label}",
        name_suffixes=[form for form, holds in forms.items() if holds],
        defaults={
            "pairing": "up_first",
            "activation": "silu",
            "normalize": True,
            "weights_dtype": torch.float32,
            "out_dtype": torch.bfloat16 if format else given["w1"].dtype,
            "is_summed": given["slot_rows"] is None,
            "weights_on_input": False,
            "batch_invariant": False,
        },
        fixed=fixed | {"w_format": format, "hidden_format": hidden_format, "w_constant": False, "w_fits_fp16": False},
        judges=dict.fromkeys(["output", "rows"] if has_fp8_between else [], _judge_after_fp8),
        constraints=[f"gemm1_out_size == {halves} * intermediate_size", *_CONSTRAINTS],
        tags=[f"quantization:{x}" for x in dict.fromkeys((format, hidden_format)) if x],
        description="A layer of experts. An id outside this rank's share adds nothing.",
    )


def _experts(**given: Any) -> TraceTemplate:
    slots = partial(Tensor, routing.SLOTS, save=True)
    inputs = {
        "topk_ids": slots(param="ids", dtype="int32", description="Each token's experts."),
        "topk_weights": slots(param="weights", dtype="float32", description="Their weights."),
    }
    return template(given, f"prerouted_topk{given['ids'].shape[1]}", (inputs, {}), {}, {}, {"total_experts": None})


TEMPLATES = {"experts": _experts}
