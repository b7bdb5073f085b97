"""The template of experts that route their own tokens. Only fi-trace loads this."""

import dataclasses
from typing import Any

from fi_moe.experts.trace import template
from fi_moe.routing import trace as routing
from fi_trace import TraceTemplate

_OUTPUTS = {"topk_weights": dataclasses.replace(routing.WEIGHTS, optional=True), "replay": routing.REPLAY}
_DEEPSEEK_EXPERTS = 256


def _routed_experts(**given: Any) -> TraceTemplate:
    # The canonical names count only local experts, so any other total than theirs is a suffix.
    experts, usual = (
        given["logits"].shape[1],
        _DEEPSEEK_EXPERTS if given["method"] == "deepseek_v3" else len(given["w1"]),
    )
    outputs = {key: spec for key, spec in _OUTPUTS.items() if given[spec.param or key] is not None}
    forms = {f"of{experts}": experts != usual}
    return template(given, routing.label(given), routing.inputs(given), outputs, forms, routing.settings(given))


TEMPLATES = {"routed_experts": _routed_experts}
