"""The templates of latent attention, dense and sparse. Only fi-trace loads this."""

from typing import Any

import torch

from fi_attention.gqa.trace import AXES, Form, form_of, results, scoring_inputs
from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

# The page size comes last in a name.
_AXES: dict[str, Var | Const] = {
    **{name: axis for name, axis in AXES.items() if name != "page_size"},
    "num_tokens": Var("Queries, each with its own keys."),
    "head_dim_ckv": Const("Features of the latent part, which is also the value.", "ckv"),
    "head_dim_kpe": Const("Features of the rope part.", "kpe"),
    "topk": Const("Slots for each query, with padding.", "topk"),
    "page_size": AXES["page_size"],
}
_SLOTS = Tensor(["num_tokens", "topk"], param="slots", description="Each is page * page_size + offset, or -1 for none.")
_SPARSE = Form({"sparse_indices": _SLOTS}, ["num_tokens", "num_qo_heads"], "attention", [], {}, [], ["sparse:topk"])


def _latent_attention(q: torch.Tensor, k: torch.Tensor, causal: bool, **given: Any) -> TraceTemplate:
    is_sparse = given["slots"] is not None
    form, cache = _SPARSE if is_sparse else form_of(q, k, causal, given), ["num_pages", "page_size"]
    parts = {
        "q_nope": Tensor([*form.rows, "head_dim_ckv"], param="q", description="The latent part of the queries."),
        "q_pe": Tensor([*form.rows, "head_dim_kpe"], param="q_rope", description="The rope part of the queries."),
        "ckv_cache": Tensor([*cache, "head_dim_ckv"], param="k", description="The values, and the keys' latent part."),
        "kpe_cache": Tensor([*cache, "head_dim_kpe"], param="k_rope", description="The rope part of the keys."),
    }
    if given["k_rope"] is None:
        del parts["q_pe"], parts["kpe_cache"]
    rule = "Each query sees only its own slots." if is_sparse else "A causal mask puts the last query at the last key."
    return TraceTemplate(
        "dsa_paged" if is_sparse else "mla_paged",
        _AXES,
        {**parts, **form.tables, **scoring_inputs(), "sm_scale": Scalar(param="scale", description="Scales scores.")},
        results(form.rows, "head_dim_ckv", "q_nope" if given["out_dtype"] is None else "out_dtype"),
        name_prefix=f"{'dsa_sparse' if is_sparse else 'mla_paged'}_{form.stage}",
        name_suffixes=form.suffixes,
        defaults={"causal": False, "out_scale": 1.0, "rope_scale": 1.0},
        fixed=form.fixed,
        constraints=form.constraints,
        tags=form.tags,
        description=f"Attention over a latent cache, which all heads share. {rule}",
    )


TEMPLATES = {"latent_attention": _latent_attention}
