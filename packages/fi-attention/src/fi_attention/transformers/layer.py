"""The function that an attention layer of transformers calls."""

from typing import Any

import torch
from torch import Tensor

from fi_attention.gqa import attention
from fi_attention.transformers.masks import plan_layer
from fi_attention.transformers.plan import read_plan
from fi_core.transformers.parts import refuse_gradients

# Keywords with which some models change the scores. Models also pass many that do not concern attention.
_REFUSED = "position_bias", "head_mask", "block_indices", "sinks", "read_index"


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    is_causal: bool | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, heads, tokens, size]` and returns `[B, tokens, heads, size]`. Only the mask sets a window."""
    if dropout:
        raise ValueError(f"dropout is {dropout}, but our attention has none: call model.eval()")
    if output_attentions:
        raise ValueError("output_attentions is set, but our attention never forms the weights: use 'eager' for them")
    for name in _REFUSED:
        if others.get(name) is not None:
            raise ValueError(f"{type(module).__name__} passes {name}, which our attention does not take")
    refuse_gradients("attention", query, key, value, s_aux)
    if torch.is_autocast_enabled(backend := "cuda" if query.is_cuda else "cpu"):  # as torch's own attention does
        query, key, value = (x.to(torch.get_autocast_dtype(backend)) for x in (query, key, value))

    (rows, heads, queries, _), keys = query.shape, key.shape[2]
    if is_causal is None:
        is_causal = bool(getattr(module, "is_causal", False))
    plan = plan_layer(attention_mask, indices, query, keys, is_causal)
    k, v, pitch = _as_rows(key, value)
    batch, mask, window = read_plan(plan, rows, queries, keys, pitch)
    if batch.page_ids is not None:
        k, v = k[:, None], v[:, None]
    out = attention(
        query.transpose(1, 2).flatten(0, 1), k, v, batch, mask=mask, window=window, scale=scaling, soft_cap=softcap,
        sinks=None if s_aux is None else s_aux.float(),
    )  # fmt: skip
    return out.view(rows, queries, heads, value.shape[3]), None


def _as_rows(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, int]:
    """Views `[slots, heads, size]` and the `pitch` at which they hold key `j` of row `b` in slot `b * pitch + j`.

    A page for each row would be simpler, but kernels are compiled for a page size, and a cache's length varies.
    """
    rows, heads, keys, _ = key.shape
    if rows == 1 or keys == 1 or all(x.stride(0) == keys * x.stride(2) for x in (key, value)):
        return key.transpose(1, 2).flatten(0, 1), value.transpose(1, 2).flatten(0, 1), keys
    # In a head-major cache the slots between two rows overlap the later heads. No query sees them.
    pitch = key.stride(0) // max(key.stride(2), 1)
    has_pitch = pitch >= keys and all(x.stride(0) == pitch * x.stride(2) for x in (key, value))
    if not has_pitch or torch.compiler.is_compiling():  # a compiler may lay out anything but a whole tensor anew
        key, value, pitch = key.contiguous(), value.contiguous(), heads * keys
    slots = (rows - 1) * pitch + keys
    k, v = (x.as_strided((slots, heads, x.shape[3]), (x.stride(2), x.stride(1), x.stride(3))) for x in (key, value))
    return k, v, pitch
