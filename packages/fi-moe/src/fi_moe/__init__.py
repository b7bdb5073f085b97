"""Routing, and fused mixture-of-experts layers."""

from fi_moe._version import __version__
from fi_moe.experts import ExpertRows, expert_rows, moe
from fi_moe.experts.weights import Experts, prepare_experts
from fi_moe.routing import Routing, route
from fi_moe.routing.methods import RoutingMethodType

__all__ = [
    "ExpertRows",
    "Experts",
    "Routing",
    "RoutingMethodType",
    "__version__",
    "expert_rows",
    "moe",
    "prepare_experts",
    "route",
]
