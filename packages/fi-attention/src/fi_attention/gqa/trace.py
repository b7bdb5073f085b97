"""The templates of attention. Only fi-trace loads this."""

from functools import partial
from typing import Any, NamedTuple

import torch

from fi_attention.kv_cache.trace import CACHE_AXES, KV_INDPTR, cache_tensor, layout_suffixes, size_axes
from fi_trace import Const, OnesBetween, Scalar, Tensor, TraceTemplate, Var

AXES: dict[str, Var | Const] = {
    "batch_size": Var("Requests."),
    "total_q": Var("Queries of all requests, with padding."),
    "total_kv": Var("Keys of all requests."),
    "max_num_pages": Var("The most pages that a request can have."),
    "num_mask_bytes": Var("Bytes that hold the masks of all requests."),
    "tree_bytes": Var("Bytes in a query's row of the mask."),
    "one": Const("The only element of a scale.", ""),
    "num_qo_heads": Const("Query heads.", "h"),
    **CACHE_AXES,
}
# In the canonical order. A call has those whose argument it gives.
_TABLES = {
    "qo_indptr": Tensor(["len_indptr"], param="q_indptr", description="Where each request's queries begin."),
    "kv_indptr": KV_INDPTR,
    "kv_indices": Tensor(["num_kv_indices"], param="page_ids", description="Page ids."),
    "kv_last_page_len": Tensor(["batch_size"], param="last_page_len", description="Keys in each request's last page."),
    "block_table": Tensor(["batch_size", "max_num_pages"], param="page_ids", description="Each request's page ids."),
    "seq_lens": Tensor(["batch_size"], param="kv_lens", description="Each request's keys."),
}
_TOTALS = {"total_q": "qo_indptr", "total_kv": "kv_indptr", "num_kv_indices": "kv_indptr"}


def _mask_inputs(rows: str, mask_bits: torch.Tensor | None) -> dict[str, Tensor]:
    """Each that a call gives adds its name to the definition's."""
    option = partial(Tensor, optional=True)
    bits = partial(option, param="mask_bits", dtype="uint8", save=True)
    if mask_bits is not None and mask_bits.ndim == 2:
        mask = {"tree_mask": bits([rows, "tree_bytes"], description="Which of its request's drafts a query sees.")}
    else:
        mask = {"packed_mask": bits(["num_mask_bytes"], description="A bit for each query and key, lowest first.")}
    return {
        "q_offsets": option(["batch_size"], description="The position of each request's first query."),
        "kv_offsets": option(["batch_size"], description="The position of each request's first key."),
        **mask,
        "mask_indptr": option(["len_indptr"], description="The byte at which each request's mask begins."),
    }


def scoring_inputs() -> dict[str, Tensor]:
    """Sinks are weights, so workloads do not store them."""
    option = partial(Tensor, optional=True)
    scale = partial(option, ["one"], dtype="float32", save=True)
    return {
        "sinks": option(["num_qo_heads"], dtype="float32", description="One more score, which has no value."),
        "device_scale": scale(description="Multiplies sm_scale."),
        "device_out_scale": scale(description="Multiplies the output."),
    }


def results(rows: list[str], size: str, like: str) -> dict[str, Tensor]:
    return {
        "output": Tensor([*rows, size], param="out", dtype_from=like, description="0 for a row that sees no key."),
        "lse": Tensor(rows, dtype="float32", description="The log-sum-exp of the scores, in base 2."),
    }


class Form(NamedTuple):
    """What a call's batch and causal flag give its template."""

    tables: dict[str, Tensor]
    rows: list[str]
    stage: str
    suffixes: list[str]
    fixed: dict[str, object]
    constraints: list[str]
    tags: list[str]


def form_of(q: torch.Tensor, k: torch.Tensor, causal: bool, given: dict[str, Any]) -> Form:
    tables = {key: x for key, x in _TABLES.items() if given[x.param or key] is not None}
    is_table, is_equal = "seq_lens" in tables and "kv_indptr" not in tables, "qo_indptr" not in tables
    tables.pop("kv_indices" if is_table else "block_table", None)
    requests = len(given["kv_lens"]) if is_table else len(given["kv_indptr"]) - 1 if "kv_indptr" in tables else None
    is_decode = is_equal and len(q) == requests
    # A request's only query is its last, and so sees every key under either mask.
    fixed: dict[str, object] = {"causal": bool(causal) and not is_decode}
    if "kv_last_page_len" in tables and k.shape[1] == 1:
        del tables["kv_last_page_len"]
        fixed["last_page_len"] = OnesBetween("kv_indptr")
    forms = {
        "table": is_table,
        "lens": "seq_lens" in tables and not is_table,
        "single": requests is None,
        "uniform": is_equal and requests is not None and not is_decode,
    }
    totals = (f"{total} >= {indptr}[-1].item()" for total, indptr in _TOTALS.items() if indptr in tables)
    return Form(
        tables,
        ["batch_size" if is_decode else "total_q", "num_qo_heads"],
        "decode" if is_decode else "prefill_causal" if causal else "prefill_noncausal",
        [form for form, holds in forms.items() if holds],
        fixed,
        ["len_indptr == batch_size + 1", *totals],
        [f"stage:{'decode' if is_decode else 'prefill'}"],
    )


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, **given: Any) -> TraceTemplate:
    form, is_paged, (qk, vo) = form_of(q, k, causal, given), k.ndim == 4, size_axes(k, v)
    is_mla = not is_paged and qk != vo and q.shape[1] == k.shape[1]
    op_type = "gqa_paged" if is_paged else "mla_ragged" if is_mla else "gqa_ragged"
    return TraceTemplate(
        op_type,
        AXES | ({"num_kv_heads": Const("As many as the query heads.", "")} if is_mla else {}),
        {
            "q": Tensor([*form.rows, qk], description="The queries."),
            "k_cache" if is_paged else "k": cache_tensor(k, qk, param="k", description="The keys."),
            "v_cache" if is_paged else "v": cache_tensor(v, vo, param="v", description="The values."),
            **form.tables,
            **_mask_inputs(form.rows[0], given["mask_bits"]),
            **scoring_inputs(),
            "sm_scale": Scalar(param="scale", description="Scales the scores; by default the head size to the -0.5."),
        },
        results(form.rows, vo, "q" if given["out_dtype"] is None else "out_dtype"),
        name_prefix=f"{op_type}_{form.stage}",
        name_suffixes=[*form.suffixes, *layout_suffixes(k, v)],
        defaults={"out_scale": 1.0, "batch_invariant": False},
        fixed=form.fixed,
        constraints=["num_qo_heads % num_kv_heads == 0", *form.constraints],
        tags=form.tags,
        description="Grouped-query attention. A causal mask puts a request's last query at its last key.",
    )


TEMPLATES = {"attention": _attention}
