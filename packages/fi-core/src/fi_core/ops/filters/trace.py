"""The templates of softmax and the filters. Only fi-trace loads this."""

from fi_core.ops.sampling.trace import AXES, UNUSED, scores_input, setting_inputs
from fi_trace import Tensor, TraceTemplate


def _template(name: str, form: str, setting: str, description: str) -> TraceTemplate:
    scores = scores_input("scores", form == "renorm")
    like = next(iter(scores)) if setting == "top_k" else None
    output = Tensor(
        ["batch_size", "vocab_size"], param="out", dtype="float32", dtype_from=like, description="The rows."
    )
    return TraceTemplate(
        "sampling_filter",
        AXES,
        scores | setting_inputs([setting]),
        {"output": output},
        name_prefix=name,
        defaults={"form": form, **UNUSED},
        constraints=[f"num_{setting}s in (1, batch_size)"],
        description=description,
    )


_SOFTMAX = _template("softmax", "softmax", "temperature", "Softmax of each row. Temperature 0 makes it uniform.")
_MASK = _template("top_k_mask_logits", "mask", "top_k", "Makes all but the largest logits of each row -inf.")
_TOP_K = _template("top_k_renorm_probs", "renorm", "top_k", "Keeps the likeliest tokens, scaled to sum to 1.")
_TOP_P = _template("top_p_renorm_probs", "renorm", "top_p", "Keeps the nucleus of each row, scaled to sum to 1.")


def _filter_rows(form: str, top_k: int, **_: object) -> TraceTemplate:
    return _SOFTMAX if form == "softmax" else _MASK if form == "mask" else _TOP_K if top_k else _TOP_P


TEMPLATES = {"filter_rows": _filter_rows}
