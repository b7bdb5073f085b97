"""The templates of RoPE. Only fi-trace loads this."""

import math
from typing import Any

import torch

from fi_attention.kv_cache.trace import (
    CACHE_AXES,
    PAGE_TABLES,
    TOKEN_PLACES,
    layout_suffixes,
    size_axes,
    written_caches,
)
from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "num_tokens": Var("Tokens."),
    "max_positions": Var("Positions in the table."),
    "batch_size": Var("Requests."),
    "num_qo_heads": Const("Query heads.", "h"),
    **CACHE_AXES,
    "rotary_size": Const("How many of a head's features rotate.", "r"),
    "nope_size": Const("How many of a head's features do not rotate.", "n"),
}
_TABLE = Tensor(["max_positions", "rotary_size"], dtype="float32", description="Cosines, then sines.")
_TABLE_ROWS = Tensor(["num_tokens"], description="Each token's row of the table.")
_QUANT_SCALES = {
    "q_scale": Scalar(description="Multiplies the queries."),
    "kv_scale": Scalar(description="Multiplies the keys and any values."),
}
_Q, _KV = ["num_tokens", "num_qo_heads"], ["num_tokens", "num_kv_heads"]


def _rope(query: torch.Tensor, key: torch.Tensor, head_size: int, **_: Any) -> TraceTemplate:
    q = ["num_tokens", *(["q_width"] if query.ndim == 2 else ["num_qo_heads", "head_size"])]
    k = ["num_tokens", *(["k_width"] if key.ndim == 2 else ["num_kv_heads", "head_size"])]
    return TraceTemplate(
        "rope",
        {
            "num_tokens": Var("Tokens."),
            "max_positions": Var("Positions in the table."),
            "num_qo_heads": Const("Query heads.", "h", math.prod(query.shape[1:]) // head_size),
            "num_kv_heads": Const("Key heads.", "kv", math.prod(key.shape[1:]) // head_size),
            "head_size": Const("Features of a head.", "d"),
            "rotary_size": Const("How many of a head's first features rotate.", "r"),
            "q_width": Const("Features of all query heads.", ""),
            "k_width": Const("Features of all key heads.", ""),
        },
        {
            "query": Tensor(q, description="The queries."),
            "key": Tensor(k, description="The keys."),
            "positions": _TABLE_ROWS,
            "cos_sin_cache": _TABLE,
        },
        {
            "query_out": Tensor(q, dtype_from="query", description="The rotated queries."),
            "key_out": Tensor(k, dtype_from="key", description="The rotated keys."),
        },
        name_suffixes=[f"{name}3d" for name, tensor in (("q", query), ("k", key)) if tensor.ndim == 3],
        defaults={"is_neox": True},
        constraints=[
            "q_width == num_qo_heads * head_size",
            "k_width == num_kv_heads * head_size",
            "rotary_size % 2 == 0 and rotary_size <= head_size",
        ],
        description="Rotary position embedding from a table.",
    )


def _from_theta(indptr: torch.Tensor | None, **_: Any) -> TraceTemplate:
    q, k = [*_Q, "head_dim"], [*_KV, "head_dim"]
    if indptr is None:
        positions = Tensor(["num_tokens"], description="Each token's position.")
    else:
        positions = Tensor(["batch_size"], description="The position of each request's first token.")
    return TraceTemplate(
        "rope",
        _AXES,
        {
            "q": Tensor(q, description="The queries."),
            "k": Tensor(k, description="The keys."),
            "positions": positions,
            "indptr": Tensor(["len_indptr"], optional=True, description="Where each request's tokens begin."),
        },
        {
            "q_out": Tensor(q, dtype_from="q", description="The rotated queries."),
            "k_out": Tensor(k, dtype_from="k", description="The rotated keys."),
        },
        name_prefix="rope_from_theta",
        defaults={"is_neox": True, "theta": 1e4, "scale": 1},
        constraints=["len_indptr == batch_size + 1"],
        description="Rotary position embedding with computed angles.",
    )


def _parts(k_rope: torch.Tensor, dtype_from: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parts of queries and keys as inputs, and as FP8 outputs. MLA's keys have no axis of heads."""
    inputs, outputs = {}, {}
    for part, size, kind in ("rope", "rotary_size", "rotating"), ("nope", "nope_size", "other"):
        for name, axes, rows in ("q", _Q, "queries"), ("k", _KV[: k_rope.ndim - 1], "keys"):
            inputs[f"{name}_{part}"] = Tensor([*axes, size], description=f"The {kind} features of the {rows}.")
            outputs[f"{name}_{part}_out"] = Tensor(
                [*axes, size], dtype_from=dtype_from, description=f"The {kind} features of the {rows}, in FP8."
            )
    return inputs, outputs


def _quantize(k_rope: torch.Tensor, **_: Any) -> TraceTemplate:
    inputs, outputs = _parts(k_rope, "dtype")
    return TraceTemplate(
        "rope",
        _AXES,
        {**inputs, "cos_sin_cache": _TABLE, "pos_ids": _TABLE_ROWS, **_QUANT_SCALES},
        outputs,
        name_prefix="rope_quantize",
        defaults={"is_neox": True, "dtype": torch.float8_e4m3fn},
        description="Rotary position embedding, then scaling to FP8.",
    )


def _quantize_append(
    k_rope: torch.Tensor, v: torch.Tensor | None, k_cache: torch.Tensor, v_cache: torch.Tensor, **_: Any
) -> TraceTemplate:
    inputs, outputs = _parts(k_rope, "k_cache")
    if v is None:
        caches, new_caches, suffixes = {}, {}, ["mla"]
        for name, size, kind in ("k_cache", "nope_size", "latent"), ("v_cache", "rotary_size", "rotated"):
            axes = ["num_pages", "page_size", size]
            caches[name] = Tensor(axes, description=f"The keys' {kind} features before the write.")
            new_caches[f"new_{name}"] = Tensor(axes, param=name, dtype_from=name, description=f"The {kind} features.")
    else:
        k_size, v_size = size_axes(k_cache, v_cache)
        inputs["v"] = Tensor([*_KV, v_size], description="The values.")
        caches, new_caches = written_caches(k_cache, v_cache, k_size, v_size)
        suffixes = layout_suffixes(k_cache, v_cache)
    angles = {"cos_sin_cache": _TABLE, "pos_ids": _TABLE_ROWS}
    return TraceTemplate(
        "rope",
        _AXES,
        {**inputs, **angles, **TOKEN_PLACES, **caches, **PAGE_TABLES, **_QUANT_SCALES},
        {"q_rope_out": outputs["q_rope_out"], "q_nope_out": outputs["q_nope_out"], **new_caches},
        name_prefix="rope_quantize_append",
        name_suffixes=suffixes,
        defaults={"is_neox": True},
        constraints=["num_kv_indices >= kv_indptr[-1].item()"],
        description="Rotary position embedding, scaling to FP8, and the write into a paged cache.",
    )


def _and_cache(k_cache: torch.Tensor, v_cache: torch.Tensor, **_: Any) -> TraceTemplate:
    size, v_size = size_axes(k_cache, v_cache)
    caches, new_caches = written_caches(k_cache, v_cache, size, v_size)
    return TraceTemplate(
        "rope",
        _AXES,
        {
            "q": Tensor([*_Q, size], description="The queries."),
            "k": Tensor([*_KV, size], description="The keys."),
            "v": Tensor([*_KV, v_size], description="The values."),
            "positions": _TABLE_ROWS,
            "cos_sin_cache": _TABLE,
            "slots": Tensor(["num_tokens"], description="Each token's slot in the cache, or -1 for padding."),
            **caches,
            "q_norm": Tensor([size], optional=True, description="The weight of each query head's RMS norm."),
            "k_norm": Tensor([size], optional=True, description="The weight of each key head's RMS norm."),
            "k_scale": Scalar(description="Divides the keys that are cached."),
            "v_scale": Scalar(description="Divides the values that are cached."),
        },
        {
            "out": Tensor([*_Q, size], dtype_from="q", description="The rotated queries."),
            "k_out": Tensor([*_KV, size], dtype_from="k", optional=True, description="The rotated keys."),
            **new_caches,
        },
        name_prefix="rope_and_cache",
        name_suffixes=layout_suffixes(k_cache, v_cache),
        defaults={"is_neox": True, "eps": 1e-6, "weight_offset": 0},
        description="RMS norm of each head, rotary position embedding, and the write into a paged cache.",
    )


TEMPLATES = {
    "rope": _rope,
    "rope_and_cache": _and_cache,
    "rope_from_theta": _from_theta,
    "rope_quantize": _quantize,
    "rope_quantize_append": _quantize_append,
}
