"""The template of RoPE. Only fi-trace loads this."""

import math
from typing import Any

import torch

from fi_trace import Const, Tensor, TraceTemplate, Var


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
            "positions": Tensor(["num_tokens"], description="Each token's row of the table."),
            "cos_sin_cache": Tensor(
                ["max_positions", "rotary_size"], dtype="float32", description="Cosines, then sines."
            ),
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


TEMPLATES = {"rope": _rope}
