"""The templates of the indexer and of its cache write. Only fi-trace loads this."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fi_attention.gqa.trace import AXES, form_of
from fi_attention.indexer.reference import keys_and_scales
from fi_trace import Const, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "num_index_heads": Const("Heads of a query.", "h"),
    "index_head_dim": Const("Features of a head, and of a key.", "d"),
    "topk": Const("Keys to select for each query.", "topk"),
    **AXES,
    "kv_cache_num_heads": Const("All heads share one key.", ""),
    "head_dim_with_scale": Const("Bytes of a key and its scale.", ""),
    "num_tokens": Var("New tokens, with padding."),
}
_CACHE_DIMS = ["num_pages", "page_size", "kv_cache_num_heads", "head_dim_with_scale"]
_CACHE = Tensor(
    _CACHE_DIMS, param="cache", dtype="int8", description="A page holds its keys' e4m3 bytes, then their fp32 scales."
)
_WIDTH = "head_dim_with_scale == index_head_dim + 4"
_SUM_PRECISION = 2**-9  # of a score, over the size of its terms: Hopper's FP8 products keep about 13 bits at each step


def _judge_by_scores(actual: torch.Tensor, exact: torch.Tensor, given: Mapping[str, Any]) -> float:
    """A key may stand in for another whose score is the same but for rounding."""
    key_bytes, scale_bytes = keys_and_scales(given["cache"])
    pages, page_size, _ = key_bytes.shape
    if not torch.equal(actual < 0, exact < 0) or (actual >= pages * page_size).any():
        return math.inf

    def ranked(token: int, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        place, weights = (slots // page_size, slots % page_size), given["weights"][token].double()
        products = key_bytes[place].view(torch.float8_e4m3fn).double() @ given["q"][token].double().T
        terms = products * scale_bytes[place].view(torch.float32)
        scores, order = (terms * (products > 0) @ weights).sort()
        return scores, (terms.abs() @ weights.abs())[order]

    worst = 0.0
    for token, (found, wanted) in enumerate(zip(actual, exact, strict=True)):
        extra, missed = found[~torch.isin(found, wanted)], wanted[~torch.isin(wanted, found)]
        if len(extra) != len(missed):
            return math.inf
        if len(extra):
            (scores, sizes), (best, best_sizes) = ranked(token, extra), ranked(token, missed)
            gaps = (scores - best).abs() / (_SUM_PRECISION * torch.maximum(sizes, best_sizes))
            worst = max(worst, float(gaps.where(scores != best, 0).nan_to_num(math.inf).max()))
    return worst


def _select(q: torch.Tensor, cache: torch.Tensor, top_k: int, **given: Any) -> TraceTemplate:
    form = form_of(q, cache, True, given)
    # Every input has a usual dtype, so that a suffix says which of them differs.
    rows, tables = form.rows[0], {name: replace(table, dtype="int32") for name, table in form.tables.items()}
    if is_table := "block_table" in tables:
        tables["block_table"] = tables.pop("block_table")  # the canonical definition has it last
    heads = [rows, "num_index_heads"]
    queries = Tensor([*heads, "index_head_dim"], param="q", dtype="float8_e4m3fn", description="The queries.")
    weights = Tensor(heads, dtype="float32", description="What each head counts for.")
    slots = Tensor([rows, "topk"], param="out", dtype="int32", description="page * page_size + offset, padded with -1.")
    forms = {"prefill": form.stage != "decode", "indptr": not is_table}
    return TraceTemplate(
        "dsa_paged",
        _AXES,
        {"q_index_fp8": queries, "k_index_cache_fp8": _CACHE, "weights": weights, **tables},
        {"topk_indices": slots},
        name_prefix="dsa_topk_indexer_fp8",
        name_suffixes=[*(x for x, holds in forms.items() if holds), *(x for x in form.suffixes if x != "table")],
        fixed={name: x for name, x in form.fixed.items() if name != "causal"} | {"top_k": top_k, "max_kv_len": None},
        judges={"topk_indices": _judge_by_scores},
        constraints=[_WIDTH, *form.constraints],
        tags=form.tags,
        description="Selects the keys up to a query's own with the largest scale * sum(weights * relu(q . key)).",
    )


_APPEND = TraceTemplate(
    "kv_cache",
    _AXES,
    {
        "keys": Tensor(["num_tokens", "index_head_dim"], description="The new keys."),
        "slots": Tensor(["num_tokens"], description="Each token's page * page_size + offset, or -1 for padding."),
        "k_index_cache_fp8": _CACHE,
    },
    {"new_cache": Tensor(_CACHE_DIMS, param="cache", dtype_from="k_index_cache_fp8", description="After the write.")},
    name_prefix="append_index_keys",
    constraints=[_WIDTH],
    description="Quantises keys to e4m3, each with its own scale, and writes them into the indexer's paged cache.",
)

TEMPLATES = {"select_slots": _select, "append_index_keys": _APPEND}
