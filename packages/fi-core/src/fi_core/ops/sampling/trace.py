"""The template of sampling. Only fi-trace loads this."""

from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_SETTINGS = {
    "top_k": ("int32", "How many of the likeliest tokens are kept; 0 or less keeps all."),
    "top_p": ("float32", "The probability that the kept tokens reach."),
    "seed": ("int64", "The key of the Philox generator."),
    "offset": ("int64", "The counter of the Philox generator; 0 by default."),
}
_INPUTS: dict[str, Tensor | Scalar] = {
    "logits": Tensor(["batch_size", "vocab_size"], description="Scores before the softmax."),
    "indices": Tensor(["num_draws"], optional=True, description="The row of logits for each draw."),
}
_AXES: dict[str, Var | Const] = {
    "batch_size": Var("Rows of logits."),
    "num_draws": Var("Tokens to draw."),
    "vocab_size": Const("Tokens in the vocabulary.", "v"),
}
for _name, (_dtype, _about) in _SETTINGS.items():
    _AXES[f"num_{_name}s"] = Var("1, or one for each draw or row.")
    _INPUTS[_name] = Scalar(_dtype, description=_about)
    _INPUTS[f"{_name}s"] = Tensor(
        [f"num_{_name}s"], dtype=_dtype, optional=True, save=True, description=f"Overrides {_name}."
    )


def _sample(indices: object, **_: object) -> TraceTemplate:
    draws = "batch_size" if indices is None else "num_draws"
    return TraceTemplate(
        "sampling_from_logits",  # flashinfer-bench judges the op_type "sampling" by an input of probabilities
        _AXES,
        _INPUTS,
        {"samples": Tensor([draws], param="out", dtype="int32", dtype_from="indices", description="The drawn tokens.")},
        name_prefix="top_k_top_p_sampling_from_logits",
        defaults={"joint": False},
        fixed={"check_nan": False},
        constraints=[f"num_{name}s in (1, batch_size, {draws})" for name in _SETTINGS],
        description="Draws tokens after a top-k and a top-p filter. The seed and the offset decide the draw.",
    )


TEMPLATES = {"sample": _sample}
