"""The template of routing, and its parts for routed experts. Only fi-trace loads this."""

from typing import Any

import torch

from fi_moe.routing.reference import BIASED
from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_LABELS = {"deepseek_v3": "ds_routing", "renormalize": "renorm"}  # as the canonical definitions have them
AXES: dict[str, Var | Const] = {
    "seq_len": Var("Tokens."),
    "num_experts": Const("Experts on all ranks together.", ""),
    "top_k": Const("Experts that a token chooses.", ""),
}
SLOTS = ["seq_len", "top_k"]
INPUTS = {
    "routing_logits": Tensor(
        ["seq_len", "num_experts"], param="logits", dtype="float32", save=True, description="The router's scores."
    ),
    "routing_bias": Tensor(
        ["num_experts"], param="bias", dtype="bfloat16", save=True, description="Steers the choice, not the weights."
    ),
}
SCALE = Scalar(param="scale", description="Multiplies the weights.")
WEIGHTS = Tensor(SLOTS, param="weights", dtype_from="weights_dtype", description="The weight of each chosen expert.")
REPLAY = Tensor(SLOTS, param="replay", dtype="int16", optional=True, description="The chosen experts, in 16 bits.")


def label(given: dict[str, Any]) -> str:
    """Names every setting in `settings`, and a bias that is missing."""
    method: str = given["method"]
    groups = f"_ng{given['groups']}_kg{given['kept_groups']}" * (given["groups"] > 1)
    unbiased = "_unbiased" * (method in BIASED and given["bias"] is None)
    return f"{_LABELS.get(method, method)}{unbiased}_topk{given['top_k']}{groups}"


def settings(given: dict[str, Any]) -> dict[str, Any]:
    named = {name: given[name] for name in ("method", "top_k", "groups", "kept_groups")}
    return named | {"scale": 1.0} if given["method"] not in BIASED else named


def inputs(given: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Scalar]]:
    tensors = {key: spec for key, spec in INPUTS.items() if given[spec.param or key] is not None}
    return tensors, {"routed_scaling_factor": SCALE} if given["method"] in BIASED else {}


def _route(**given: Any) -> TraceTemplate:
    tensors, scalars = inputs(given)
    ids = Tensor(SLOTS, param="ids", dtype="int32", description="The chosen experts, best first.")
    return TraceTemplate(
        "moe_routing",
        AXES | {"num_experts": Const(AXES["num_experts"].description, "e")},
        {**tensors, **scalars},
        {"topk_ids": ids, "topk_weights": WEIGHTS, "replay": REPLAY},
        name_prefix=f"route_{label(given)}",
        defaults={"normalize": True, "weights_dtype": torch.float32},
        fixed=settings(given),
        description="Each token's experts and their weights, computed in fp32. Ties go to the lower id.",
    )


TEMPLATES = {"route": _route}
