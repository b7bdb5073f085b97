"""Example calls of FlashInfer's MLA names. Those that attend share one kernel for each form of table."""

from functools import partial

import torch

import fi_attention
from fi_core.examples import Bound, Example, Inputs

_HEADS, _PAGE_SIZE, _PAGES_EACH = 16, 64, 4
_LATENT, _ROPE, _SCALE = 512, 64, 0.07
_KV_LENS = (200, 33)


def _inputs(make: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """One query for each request, the cache, and the requests' block tables and lengths."""
    requests = len(_KV_LENS)
    q = make.normal(requests, 1, _HEADS, _LATENT + _ROPE)
    cache = make.normal(requests * _PAGES_EACH, _PAGE_SIZE, _LATENT + _ROPE)
    return q, cache, make.permutation(len(cache)).view(requests, -1), make.indices(_KV_LENS)


def _page_lists(make: Inputs, tables: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return make.indices(range(0, tables.numel() + 1, _PAGES_EACH)), tables.flatten()


def _wrapper(make: Inputs) -> Bound:
    _, cache, tables, lengths = _inputs(make)
    q = make.normal(7, _HEADS, _LATENT + _ROPE)
    wrapper = fi_attention.BatchMLAPagedAttentionWrapper(make.indices([]))
    layer = _HEADS, _LATENT, _ROPE, _PAGE_SIZE, True, _SCALE, q.dtype, cache.dtype
    kv_indptr, page_ids = _page_lists(make, tables)
    wrapper.plan(make.indices([0, 5, 7]), kv_indptr, page_ids, lengths, *layer)
    return partial(wrapper.run, q[..., :_LATENT], q[..., _LATENT:], cache[..., :_LATENT], cache[..., _LATENT:])


def _function(make: Inputs, name: str) -> Bound:
    q, cache, *tables = _inputs(make)
    arguments = q, cache[:, None], make.indices([]), 128, _LATENT, _ROPE, *tables, max(_KV_LENS)
    return partial(getattr(fi_attention, name), *arguments, bmm1_scale=_SCALE)


def _xqa(make: Inputs) -> Bound:
    q, cache, tables, lengths = _inputs(make)
    out, unused = make.normal(*q.shape[:-1], _LATENT), make.indices([])
    return partial(fi_attention.xqa_mla, q, cache, cache, tables, lengths, out, unused, unused, _PAGE_SIZE, _SCALE)


def _cute_dsl_wrapper(make: Inputs) -> Bound:
    wrapper = fi_attention.BatchMLADecodeCuteDSLWrapper(make.indices([]))
    wrapper.plan(_LATENT, _ROPE, _HEADS, _PAGE_SIZE)
    return partial(wrapper.run, *_inputs(make), max(_KV_LENS), _SCALE)


def _append(make: Inputs) -> Bound:
    _, _, tables, lengths = _inputs(make)
    kv_indptr, page_ids = _page_lists(make, tables)
    rows = make.normal(4, _LATENT), make.normal(4, _ROPE)
    caches = make.normal(len(page_ids), _PAGE_SIZE, _LATENT), make.normal(len(page_ids), _PAGE_SIZE, _ROPE)
    places = make.indices([0, 0, 1, -1]), make.indices([63, 64, 32, 0])
    append = fi_attention.append_paged_mla_kv_cache
    return partial(append, *rows, *places, *caches, page_ids, kv_indptr, lengths % _PAGE_SIZE)


def _concat(make: Inputs) -> Bound:
    k, projected, k_rope = make.normal(5, _HEADS, 192), make.normal(5, _HEADS, 256), make.normal(5, 1, _ROPE)
    return partial(fi_attention.concat_mla_k, k, projected[..., :128], k_rope)


EXAMPLES: dict[str, Example] = {
    "MLA wrapper": _wrapper,
    "MLA CuteDSL wrapper": _cute_dsl_wrapper,
    "trtllm MLA decode": partial(_function, name="trtllm_batch_decode_with_kv_cache_mla"),
    "xqa MLA batch decode": partial(_function, name="xqa_batch_decode_with_kv_cache_mla"),
    "xqa MLA": _xqa,
    "MLA cache append": _append,
    "MLA keys joined": _concat,
}
