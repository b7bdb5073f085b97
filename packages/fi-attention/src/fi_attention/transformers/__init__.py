"""The attention of `fi_core.transformers.patch`. Only that call and `register` import this package."""

import inspect
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from fi_attention.transformers.layer import attend
from fi_attention.transformers.masks import plan_step
from fi_core.transformers.parts import IMPLEMENTATION, Change, refuse_fp32_on_gpu

_OTHER_KERNELS = "_supports_attention_backend", "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"
_BIASES = {"position_bias", "prepare_dynamic_mask"}  # as in T5 and Doge


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, plan_step)


def propose(model: Any) -> Change:
    layers = {name: module for name, module in model.named_modules() if _calls_the_hook(module)}
    kept = {
        name: f"{type(module).__name__} does not use transformers' AttentionInterface"
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Attention") and not any(map(_calls_the_hook, module.modules()))
    }
    if reason := _why_not(model):
        return Change((), kept | dict.fromkeys(layers, reason), lambda: None)
    refuse_fp32_on_gpu("attention", layers)
    if layers and model.config.output_attentions:
        raise ValueError("config.output_attentions is set, but our attention never forms the weights")
    return Change(layers, kept, lambda: model.set_attn_implementation(IMPLEMENTATION))


def _names_in_forward(module: torch.nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return () if code is None else code.co_names + code.co_varnames


def _calls_the_hook(module: torch.nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_in_forward(module)


def _why_not(model: Any) -> str | None:
    """One setting switches a whole model and its masks, so every part of it must follow."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(map(_calls_the_hook, part.modules())):
            is_open = any(getattr(part, flag, False) for flag in _OTHER_KERNELS)
            if not (is_open and part._can_set_attn_implementation()):
                return f"{type(part).__name__} supports only its own attention"
        if _calls_the_hook(part) and not _BIASES.isdisjoint(_names_in_forward(part)):
            return f"{type(part).__name__} adds a bias to its scores"
    return None
