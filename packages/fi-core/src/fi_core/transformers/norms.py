"""RMS norms. transformers has no registry for them, so each module that proves to be one gets a new `forward`."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fi_core.checks import FLOATS
from fi_core.ops.norm import gemma_rmsnorm, reference, rmsnorm
from fi_core.transformers.parts import Change, refuse_gradients

_Norm = Callable[[Tensor, Tensor, float], Tensor]


def register() -> None:
    pass


def propose(model: torch.nn.Module) -> Change:
    found: dict[str, Callable[..., Tensor]] = {}
    kept = {}
    for name, module in model.named_modules():
        if "Norm" in type(module).__name__:
            forward = _new_forward(module)
            if isinstance(forward, str):
                kept[name] = f"{type(module).__name__} {forward}"
            else:
                found[name] = forward

    def apply() -> None:
        # The module stays, and with it its class, hooks and weight.
        for name, forward in found.items():
            model.get_submodule(name).forward = forward

    return Change(found, kept, apply)


def _forward(module: Any, norm: _Norm, eps: float, hidden_states: Tensor) -> Tensor:
    weight = module.weight
    refuse_gradients("norm", hidden_states, weight)
    if hidden_states.dtype is not weight.dtype:  # the classes disagree on the result's dtype
        return type(module).forward(module, hidden_states)  # type: ignore[no-any-return]
    shape = hidden_states.shape
    if len(shape) in (2, 3):
        return norm(hidden_states, weight, eps)
    return norm(hidden_states.reshape(-1, shape[-1]), weight, eps).view(shape)


def _new_forward(module: torch.nn.Module) -> Callable[..., Tensor] | str:
    """Or why there is none."""
    if own := vars(module).get("forward"):
        return own if getattr(own, "func", None) is _forward else "has a forward that another library replaced"
    if len(inspect.signature(module.forward).parameters) != 1:
        return "takes more than one input"
    weight = getattr(module, "weight", None)
    is_plain = type(weight) is torch.nn.Parameter and weight.ndim == 1 and weight.dtype in FLOATS
    if not is_plain or list(module.state_dict()) != ["weight"]:
        return "needs a plain weight vector, and no other tensor"
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if isinstance(eps, float):
        for norm, offset in (rmsnorm, 0), (gemma_rmsnorm, 1):
            if _is_rmsnorm(module, eps, offset):
                return partial(_forward, module, norm, eps)
    return "computes something other than an RMS norm"


def _is_rmsnorm(module: Any, eps: float, offset: int) -> bool:
    """Runs a copy on the CPU with a random weight, since a trained or fresh one could hide a difference."""
    width, generator = len(module.weight), torch.Generator().manual_seed(0)
    noise = torch.randn(7, width, generator=generator, dtype=torch.float32, device="cpu")
    # The smallest rows show where `eps` enters, the largest any clamp, and the shift any centring.
    weight, x = noise[0], (noise[1:].view(2, 3, width) + 0.5) * noise.new_tensor([[eps**0.5], [1], [1000]])
    probe = copy.copy(module)
    probe._parameters = {**module._parameters, "weight": weight}
    try:
        with torch.autocast("cpu", enabled=False):
            theirs = probe.forward(x.clone())
        return theirs.shape == x.shape and torch.allclose(
            theirs, reference.rmsnorm(x, weight + offset, eps), 1e-4, 1e-6
        )
    except Exception:  # it wants other axes or arguments, so it is some other norm
        return False
