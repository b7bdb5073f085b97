"""One request, with its keys in one piece."""

import torch
from torch import Tensor

from fi_attention.adapters.base import Result, ragged_cache
from fi_attention.adapters.functions.arguments import out_dtype_of
from fi_attention.adapters.masks import GivenMask, given_mask
from fi_attention.adapters.options import (
    Scale,
    as_cap,
    check_choice,
    product,
    refuse_rope,
    refuse_unimplemented,
    window_of,
)
from fi_attention.bits import packbits
from fi_attention.gqa import attention
from fi_attention.gqa.arguments import ROW_DTYPES
from fi_attention.gqa.mask import Mask
from fi_core import public
from fi_core.checks import FP8S, check_tensor


@public
def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: object = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
) -> Result:
    """Return the attention of `q`, `[queries, heads, size]`, over all of `k` and `v`. A mask replaces `causal`."""
    refuse_unimplemented(scale_q=scale_q, scale_k=scale_k, scale_v=scale_v, kv_cache_sf=kv_cache_sf)
    refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
    check_choice("kv_layout", kv_layout, ("NHD", "HND"))
    queries, _, size = check_tensor("q", q, ROW_DTYPES, 3)
    if q.dtype in FP8S and o_dtype is None:
        raise ValueError(f"o_dtype is None, but must be given when q is {q.dtype}")
    k, v = ragged_cache(k, v, kv_layout)
    given = given_mask("custom_mask", custom_mask, "packed_custom_mask", packed_custom_mask)
    return attention(
        q,
        k,
        v,
        causal=causal and given is None,
        window=window_of(window_left),
        mask=None if given is None else _packed(given, queries, k.shape[0]),
        soft_cap=as_cap(logits_soft_cap) or None,
        scale=product(sm_scale=_or_default(sm_scale, size), k_scale=k_scale),
        out_scale=product(v_scale=v_scale),
        out_dtype=out_dtype_of("o_dtype", o_dtype),
        return_lse=return_lse,
    )


@public
def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Result:
    """Return the attention of one query, `[heads, size]`, over all of `k` and `v`."""
    refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
    check_choice("kv_layout", kv_layout, ("NHD", "HND"))
    _, size = check_tensor("q", q, ROW_DTYPES, 2)
    k, v = ragged_cache(k, v, kv_layout)
    result = attention(
        q.unsqueeze(0),
        k,
        v,
        window=window_of(window_left),
        soft_cap=as_cap(logits_soft_cap) or None,
        scale=product(sm_scale=_or_default(sm_scale, size), q_scale=q_scale, k_scale=k_scale),
        out_scale=1.0 if v_scale is None else product(v_scale=v_scale),
        return_lse=return_lse,
    )
    return (result[0].squeeze(0), result[1].squeeze(0)) if isinstance(result, tuple) else result.squeeze(0)


def _or_default(sm_scale: float | None, size: int) -> float:
    return (size or 1) ** -0.5 if sm_scale is None else sm_scale  # `attention` refuses size 0


def _packed(given: GivenMask, queries: int, keys: int) -> Mask:
    name, flat = given
    is_packed = flat.dtype is torch.uint8
    needed = (queries * keys + 7) // 8 if is_packed else queries * keys
    if flat.numel() < needed or (flat.numel() > needed and not is_packed):
        raise ValueError(f"{name} has {flat.numel()} elements, but {queries} queries and {keys} keys need {needed}")
    return Mask.packed(flat if is_packed else packbits(flat, "little"))
