"""Turns transformers' descriptions of a mask into plans."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from fi_attention.transformers.plan import all_keys, plan_spans, plan_visible
from fi_core import check_errors
from fi_core.cards import is_capturing
from fi_core.checks import FLOATS, check_tensor
from fi_core.gpu import gpu_finder


def plan_step(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    config: Any = None,
    **_: Any,
) -> Tensor:
    """The mask function, which transformers calls once a step for each kind of layer."""
    is_causal = mask_function is masking_utils.causal_mask_function
    window = local_size if local_size and _is_window(mask_function, local_size) else 0
    diagonal = q_offset - kv_offset if is_causal or window else None
    is_interval = diagonal is not None or mask_function is masking_utils.bidirectional_mask_function
    has_indexer = getattr(config, "index_topk", None) is not None  # such models compute with eager's mask

    if is_interval and q_length > 1 and not has_indexer:
        if attention_mask is None:
            return plan_spans(all_keys(batch_size, kv_length, device), q_length, diagonal, window)
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        bounds = _single_runs(padding[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1))
        if bounds is not None:
            return plan_spans(bounds, q_length, diagonal, window)
    visible: Tensor = masking_utils.sdpa_mask(
        batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
        mask_function=mask_function, attention_mask=attention_mask, allow_is_causal_skip=False, use_vmap=use_vmap,
        device=device,
    )  # fmt: skip
    if has_indexer:
        return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
    return plan_visible(visible[:, 0], diagonal)


def plan_layer(mask: Tensor | None, indices: Tensor | None, query: Tensor, keys: int, is_causal: bool) -> Tensor:
    """The plan for a layer whose mask may have come from elsewhere. `indices` are each query's chosen keys."""
    rows, _, queries, _ = query.shape
    if indices is None and mask is None:
        return plan_spans(all_keys(rows, keys, query.device), queries, 0 if is_causal and queries > 1 else None)
    if indices is None and mask is not None and mask.dtype is torch.int32 and mask.ndim == 4:
        return mask
    visible, is_biased = _visible(mask, query, keys)
    return plan_visible(visible if indices is None else visible & _chosen(indices, keys), is_bad=is_biased)


def _may_read(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or tensor.is_meta or is_capturing())


def _is_window(mask_function: Callable[..., Any], size: int) -> bool:
    """Windows come as anonymous closures, which torch.compile cannot look into."""
    if torch.compiler.is_compiling():
        return False
    return _is_same(mask_function, masking_utils.sliding_window_causal_mask_function(size))


def _is_same(found: Any, known: Any) -> bool:
    if isinstance(known, tuple):
        return isinstance(found, tuple) and len(found) == len(known) and all(map(_is_same, found, known))
    if not callable(known):
        return type(found) is type(known) and found == known
    if getattr(found, "__code__", None) is not known.__code__:
        return False
    return _is_same(*(tuple(cell.cell_contents for cell in x.__closure__ or ()) for x in (found, known)))


def _single_runs(padding: Tensor) -> Tensor | None:
    """Each row's first key and the end of its keys, if no row has a hole. Finding that out waits for the device."""
    if not _may_read(padding):
        return None
    start, count = (padding.cumsum(1) == 0).sum(1, keepdim=True), padding.sum(1, keepdim=True)
    key = torch.arange(padding.shape[1], device=padding.device)
    has_holes = (padding & (key >= start + count)).any()
    return None if has_holes else torch.cat([start, start + count], 1)


def _visible(mask: Tensor | None, query: Tensor, keys: int) -> tuple[Tensor, Tensor | None]:
    """A boolean or additive 4-D mask as `[B, 1 or queries, keys]` flags, and any unchecked flags of biased rows."""
    shape = check_tensor("attention_mask", mask, (torch.bool, *FLOATS, torch.float64), 4)
    assert mask is not None
    rows, _, queries, _ = query.shape
    is_shared = shape[1] == 1 or mask.stride(1) == 0
    if shape[0] not in (1, rows) or not is_shared or shape[2] not in (1, queries) or shape[3] != keys:
        raise ValueError(
            f"attention_mask has shape {tuple(shape)}, but needs (1 or {rows}, 1, 1 or {queries}, {keys}), "
            "the same for every head"
        )
    mask, is_biased = mask[:, 0], None
    if mask.dtype is not torch.bool:
        is_hidden = mask <= max(torch.finfo(mask.dtype).min, torch.finfo(query.dtype).min)
        mask = mask == 0
        is_biased = _refuse_bias(~(mask | is_hidden).flatten(1).all(1, keepdim=True), queries)
    return mask.expand(rows, -1, -1), is_biased


def _refuse_bias(is_biased: Tensor, queries: int) -> Tensor | None:
    """Returns the flags if reading them must be left to the kernels, as in a decode step, which must not wait."""
    if not _may_read(is_biased):
        return is_biased
    if queries == 1 and gpu_finder.get()(is_biased):
        check_errors()  # of earlier layers and steps: transformers would never ask
        return is_biased
    if is_biased.any():
        raise ValueError(
            "attention_mask holds a bias, but our attention takes only 0, and the dtype's minimum or -inf to hide a key"
        )
    return None


def _chosen(indices: Tensor, keys: int) -> Tensor:
    rows, queries, _ = check_tensor("indices", indices, (torch.int32, torch.int64), 3)
    places = indices.long().where((indices >= 0) & (indices < keys), keys)  # padding goes to a spare column
    return indices.new_zeros((rows, queries, keys + 1), dtype=torch.bool).scatter(2, places, True)[..., :keys]
