"""The template of cache writes, and how any template declares a cache. Only fi-trace loads this."""

from typing import Any

import torch

from fi_trace import Const, Tensor, TraceTemplate, Var

CACHE_AXES: dict[str, Var | Const] = {
    "num_pages": Var("Pages in the cache."),
    "len_indptr": Var("One more than there are requests."),
    "num_kv_indices": Var("Page ids, of which the last may be unused."),
    "num_kv_heads": Const("Key and value heads.", "kv"),
    "head_dim": Const("Features of a head.", "d"),
    "qk_dim": Const("Features of a query or key head.", "qk"),
    "vo_dim": Const("Features of a value or output head.", "vo"),
    "page_size": Const("Tokens in a page.", "ps"),
}
KV_INDPTR = Tensor(["len_indptr"], description="Where each request's page ids or keys begin.")
TOKEN_PLACES = {
    "batch_indices": Tensor(["num_tokens"], description="Each token's request, or -1 for padding."),
    "positions": Tensor(["num_tokens"], description="Each token's position in its request."),
}
PAGE_TABLES = {"kv_indptr": KV_INDPTR, "kv_indices": Tensor(["num_kv_indices"], description="Page ids.")}


def size_axes(k: torch.Tensor, v: torch.Tensor) -> tuple[str, str]:
    return ("head_dim", "head_dim") if k.shape[-1] == v.shape[-1] else ("qk_dim", "vo_dim")


def is_head_major(cache: torch.Tensor) -> bool:
    """Operators get every cache as a token-major view. With one head or one slot, the layouts are the same."""
    return min(cache.shape[-3:-1]) > 1 and cache.stride(-2) > cache.stride(-3)


def cache_tensor(cache: torch.Tensor, size: str, **options: Any) -> Tensor:
    """A paged or ragged cache, with its axes in the order in which they lie in memory."""
    *pages, slots = ["num_pages", "page_size"] if cache.ndim == 4 else ["total_kv"]
    if is_head_major(cache):
        return Tensor([*pages, "num_kv_heads", slots, size], transpose=(len(pages), len(pages) + 1), **options)
    return Tensor([*pages, slots, "num_kv_heads", size], **options)


def layout_suffixes(k: torch.Tensor, v: torch.Tensor) -> list[str]:
    head_major = [f"{name}_hnd" for name, cache in (("k", k), ("v", v)) if is_head_major(cache)]
    return ["hnd"] if len(head_major) == 2 else head_major


def written_caches(
    k_cache: torch.Tensor, v_cache: torch.Tensor, k_size: str, v_size: str
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs and the outputs of a write."""
    inputs, outputs = {}, {}
    for name, cache, size, rows in ("k_cache", k_cache, k_size, "keys"), ("v_cache", v_cache, v_size, "values"):
        inputs[name] = cache_tensor(cache, size, description=f"The {rows} before the write.")
        outputs[f"new_{name}"] = cache_tensor(cache, size, param=name, dtype_from=name, description=f"The {rows}.")
    return inputs, outputs


def _append(k_cache: torch.Tensor, v_cache: torch.Tensor, **_: Any) -> TraceTemplate:
    k_size, v_size = size_axes(k_cache, v_cache)
    caches, new_caches = written_caches(k_cache, v_cache, k_size, v_size)
    return TraceTemplate(
        "kv_cache",
        {"num_tokens": Var("New tokens, with padding."), **CACHE_AXES},
        {
            "append_key": Tensor(["num_tokens", "num_kv_heads", k_size], description="The new keys."),
            "append_value": Tensor(["num_tokens", "num_kv_heads", v_size], description="The new values."),
            **TOKEN_PLACES,
            **caches,
            **PAGE_TABLES,
        },
        new_caches,
        name_prefix="append_paged_kv_cache",
        name_suffixes=layout_suffixes(k_cache, v_cache),
        constraints=["num_kv_indices >= kv_indptr[-1].item()"],
        description="Writes new keys and values into a paged cache.",
    )


def _append_latent() -> TraceTemplate:
    rows, caches, new_caches = {}, {}, {}
    for part, meaning in ("ckv", "latent parts"), ("kpe", "rope parts"):
        name, axes = f"{part}_cache", ["num_pages", "page_size", f"head_dim_{part}"]
        rows[f"append_{part}"] = Tensor(["num_tokens", axes[2]], description=f"The new {meaning}.")
        caches[name] = Tensor(axes, description=f"The {meaning} before the write.")
        new_caches[f"new_{name}"] = Tensor(axes, param=name, dtype_from=name, description=f"The {meaning}.")
    return TraceTemplate(
        "kv_cache",
        {
            "num_tokens": Var("New tokens, with padding."),
            "head_dim_ckv": Const("Latent features of a token.", "ckv"),
            "head_dim_kpe": Const("Rope features of a token.", "kpe"),
            **CACHE_AXES,
        },
        {**rows, **TOKEN_PLACES, **caches, **PAGE_TABLES},
        new_caches,
        name_prefix="append_paged_mla_kv_cache",
        constraints=["num_kv_indices >= kv_indptr[-1].item()"],
        description="Writes new tokens into a paged latent cache.",
    )


TEMPLATES = {
    "append_paged_kv_cache": _append,
    "append_paged_mla_kv_cache": _append_latent(),
    "get_batch_indices_positions": None,
    "get_cache_slots": None,
}
