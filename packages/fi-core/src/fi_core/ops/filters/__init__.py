"""Softmax and the sampler's filters, for callers that need whole rows and not only a token."""

import torch
from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, check_or_allocate
from fi_core.operator import Operator
from fi_core.ops.filters import launch, reference
from fi_core.ops.sampling.arguments import check_fraction, check_scores, check_top_k, number_or_tensor

__all__ = ["softmax", "top_k_mask_logits", "top_k_renorm_probs", "top_p_renorm_probs"]

_filter_rows = Operator("filter_rows", reference=reference.filter_rows, launcher=launch.filter_rows, writes=["out"])


@public
def softmax(logits: Tensor, temperature: float | Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """The fp32 softmax of each row of `logits / temperature`. NaN counts as `-inf`, and a row of those gives zeros.

    A temperature of 0 or less gives every other token the same probability. It does not pick the largest.
    """
    shape = check_scores("logits", logits)
    t, ts = number_or_tensor("temperature", 1.0 if temperature is None else temperature, FLOATS, shape[0], shape[0])
    if t != t:
        raise ValueError("temperature is nan, but must be a number")
    out = check_or_allocate("out", None, torch.float32, shape, logits)
    _filter_rows(logits, "softmax", t, ts, 0, None, 1.0, None, out)
    return out


@public
def top_k_mask_logits(logits: Tensor, top_k: int | Tensor) -> Tensor:
    """Keep the `top_k` largest logits of each row, and make the rest `-inf`. The lower index wins a tie."""
    return _keep_top_k("logits", logits, "mask", top_k)


@public
def top_k_renorm_probs(probs: Tensor, top_k: int | Tensor, is_deterministic: bool = False) -> Tensor:
    """Scale the `top_k` largest of each row to sum to 1, and make the rest 0. The lower index wins a tie."""
    return _keep_top_k("probs", probs, "renorm", top_k)


@public
def top_p_renorm_probs(probs: Tensor, top_p: float | Tensor, is_deterministic: bool = False) -> Tensor:
    """Keep the tokens whose strictly likelier ones sum to less than `top_p` of their row, and renormalise in fp32."""
    shape = check_scores("probs", probs)
    p, ps = check_fraction("top_p", top_p, shape[0], shape[0])
    out = check_or_allocate("out", None, torch.float32, shape, probs)
    _filter_rows(probs, "renorm", 1.0, None, 0, None, p, ps, out)
    return out


def _keep_top_k(name: str, scores: Tensor, form: str, top_k: int | Tensor) -> Tensor:
    rows, vocabulary = shape = check_scores(name, scores)
    k, ks = check_top_k(top_k, vocabulary, rows, rows)
    out = check_or_allocate("out", None, scores.dtype, shape, scores)
    # A k above 0 tells the reference and the template that this is top-k, even where it keeps all.
    _filter_rows(scores, form, 1.0, None, k or vocabulary, ks, 1.0, None, out)
    return out
