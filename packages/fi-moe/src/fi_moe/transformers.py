"""The experts of `fi_core.transformers.patch`. Only that call and `register` import this module.

Each call reads the module's own parameters, so there is no second copy of them, and none that could go stale.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.integrations import moe as their_moe

from fi_core.checks import FLOATS
from fi_core.transformers.parts import IMPLEMENTATION, Change, refuse_fp32_on_gpu, refuse_gradients
from fi_gemm import grouped_linear
from fi_gemm.parts import as_given
from fi_moe.experts import moe
from fi_moe.experts.weights import as_experts

# By whether there is a gate, and the class of the activation.
_FUSED = {
    (True, activations.SiLUActivation): "swiglu",
    (True, torch.nn.SiLU): "swiglu",
    (True, activations.GELUActivation): "geglu",
    (True, activations.GELUTanh): "geglu_tanh",
    (False, activations.ReLUSquaredActivation): "relu2",
}


def register() -> None:
    their_moe.ExpertsInterface.register(IMPLEMENTATION, run_experts)


def propose(model: Any) -> Change:
    layers: dict[str, Any] = {name: module for name, module in model.named_modules() if _calls_the_hook(module)}
    kept = {
        name: f"{type(module).__name__} does not use transformers' ExpertsInterface"
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Experts") and name not in layers
    }
    # One setting switches all layers.
    if reason := next(filter(None, map(_why_not, layers.values())), None):
        return Change((), kept | dict.fromkeys(layers, reason), lambda: None)
    refuse_fp32_on_gpu("experts", layers)

    def apply() -> None:
        for module in layers.values():
            module.config._experts_implementation = IMPLEMENTATION
            if module.is_transposed:  # the fast kernel needs contiguous inputs for each output; the values stay
                for weight in _parameters(module)[:2]:
                    weight.data = weight.data.mT.contiguous().mT

    return Change(layers, kept, apply)


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if reason := _why_not(module):
        raise ValueError(f"experts_implementation is {IMPLEMENTATION!r}, but {reason}")
    w1, w2, b1, b2 = _parameters(module)
    refuse_gradients("experts", hidden_states, top_k_weights, w1, w2, b1, b2)
    if module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    if activation := _fused_activation(module):
        experts = as_experts(as_given(w1), as_given(w2), b1=b1, b2=b2, activation=activation, pairing="gate_first")
        return moe(hidden_states, (top_k_index, top_k_weights), experts)

    # Around the module's own activation. Ids past the last expert belong to other ranks, and sort to the end.
    ids, slots = top_k_index.flatten().sort(stable=True)
    indptr = torch.searchsorted(ids, torch.arange(len(w1) + 1, dtype=ids.dtype, device=ids.device))
    mid = grouped_linear(hidden_states[slots // top_k_index.shape[1]], w1, b1, indptr=indptr)
    mid = module._apply_gate(mid) if module.has_gate else module.act_fn(mid)
    rows = grouped_linear(mid, w2, b2, indptr=indptr).where(ids[:, None] < len(w1), 0)
    by_slot = torch.empty_like(rows).index_copy_(0, slots, rows).view(*top_k_index.shape, rows.shape[1])
    return (by_slot * top_k_weights[..., None].float()).sum(1).to(hidden_states.dtype)


def _calls_the_hook(module: torch.nn.Module) -> bool:
    """transformers' decorator of experts leaves these marks."""
    return hasattr(module, "has_gate") and hasattr(module, "is_concatenated")


def _parameters(module: Any) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    b1, b2 = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    return getattr(module, first), module.down_proj, b1, b2


def _why_not(module: Any) -> str | None:
    weight = getattr(module, "down_proj", None)
    if not isinstance(weight, Tensor) or weight.dtype not in FLOATS or hasattr(weight, "device_mesh"):
        return f"{type(module).__name__} has quantised or sharded weights"
    if getattr(module, "has_post_expert_norm", False):
        return f"{type(module).__name__} normalises each expert's result"
    return None


def _fused_activation(module: Any) -> str | None:
    if module.has_gate and type(module)._apply_gate is not their_moe._default_apply_gate:
        return None
    return _FUSED.get((module.has_gate, type(module.act_fn)))
