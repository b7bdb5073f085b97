"""The templates of sampling. Only fi-trace loads this."""

from collections.abc import Sequence
from typing import Any

from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_SETTINGS = {
    "temperature": ("float32", "Divides the logits."),
    "top_k": ("int32", "How many of the likeliest tokens are kept; 0 or less keeps all."),
    "top_p": ("float32", "The probability that the kept tokens reach."),
    "min_p": ("float32", "The least probability that is kept, over the largest."),
    "seed": ("int64", "The key of the Philox generator."),
    "offset": ("int64", "The counter of the Philox generator; 0 by default."),
}
UNUSED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
AXES: dict[str, Var | Const] = {
    "batch_size": Var("Rows of logits."),
    "num_draws": Var("Tokens to draw."),
    "vocab_size": Const("Tokens in the vocabulary.", "v"),
    "mask_words": Const("Words of 32 bits that cover the vocabulary.", ""),
    **{f"num_{name}s": Var("1, or one for each draw or row.") for name in _SETTINGS},
}


def scores_input(param: str, are_probs: bool) -> dict[str, Tensor | Scalar]:
    dims = ["batch_size", "vocab_size"]
    if are_probs:
        return {"probs": Tensor(dims, param=param, dtype="float32", description="Weights, which need not sum to 1.")}
    return {"logits": Tensor(dims, param=param, description="Scores before the softmax.")}


def setting_inputs(names: Sequence[str]) -> dict[str, Tensor | Scalar]:
    inputs: dict[str, Tensor | Scalar] = {}
    for name in names:
        dtype, about = _SETTINGS[name]
        inputs[name] = Scalar(dtype, description=about)
        inputs[f"{name}s"] = Tensor(
            [f"num_{name}s"], dtype=dtype, optional=True, save=True, description=f"Overrides {name}."
        )
    return inputs


def _sample(**call: Any) -> TraceTemplate:
    # A stored call that is older than a setting has None for it.
    used = [name for name, off in UNUSED.items() if call[name] not in (off, None) or call[f"{name}s"] is not None]
    if call["from_probs"]:
        kind, prefix = "sampling_from_probs", "_".join([*used, "sampling_from_probs"])
    elif {"temperature", "min_p"} & {*used} or call["mask"] is not None or call["logprobs"] is not None:
        kind, prefix, used = "sampling_from_logits", "sample", [*UNUSED]
    else:
        kind, prefix, used = "sampling_from_logits", "top_k_top_p_sampling_from_logits", ["top_k", "top_p"]
    settings, draws = [*used, "seed", "offset"], "batch_size" if call["indices"] is None else "num_draws"
    return TraceTemplate(
        kind,  # not "sampling", whose definitions have no seed: flashinfer-bench expects a new draw from each call
        AXES,
        {
            **scores_input("logits", call["from_probs"]),
            "indices": Tensor(["num_draws"], optional=True, description="The row of logits for each draw."),
            "mask": Tensor(["batch_size", "mask_words"], optional=True, description="A set bit allows its token."),
            **setting_inputs(settings),
        },
        {
            "samples": Tensor(
                [draws], param="out", dtype="int32", dtype_from="indices", description="The drawn tokens."
            ),
            "valid": Tensor([draws], dtype="bool", optional=True, description="Whether there was a token to draw."),
            "logprobs": Tensor([draws], dtype="float32", optional=True, description="Taken before the filters."),
        },
        name_prefix=prefix,
        name_suffixes=["seeded"] if call["from_probs"] else [],  # the bare names are those of the seedless definitions
        defaults={"joint": False, **UNUSED},
        fixed={"check_nan": False, "from_probs": bool(call["from_probs"])},
        constraints=[f"num_{name}s in (1, batch_size, {draws})" for name in settings],
        description="Draws tokens after the filters among the inputs. The seed and the offset decide the draw.",
    )


TEMPLATES = {"sample": _sample}
