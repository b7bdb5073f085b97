"""Example calls of the norms, activations and sampling."""

from functools import partial

import torch

from fi_core import ops
from fi_core.examples import Bound, Example, Inputs


def _rmsnorm(make: Inputs) -> Bound:
    return partial(ops.rmsnorm, make.normal(7, 4096), make.normal(4096))


def _fused_add_rmsnorm(make: Inputs) -> Bound:
    return partial(ops.fused_add_rmsnorm, make.normal(7, 4096), make.normal(7, 4096), make.normal(4096))


def _silu_and_mul(make: Inputs) -> Bound:
    return partial(ops.silu_and_mul, make.normal(7, 2 * 14336))


def _sampling(make: Inputs) -> Bound:
    logits = 3 * make.normal(7, 32000, dtype=torch.float32)
    return partial(ops.top_k_top_p_sampling_from_logits, logits, 50, 0.9, seed=1, offset=0)


EXAMPLES: dict[str, Example] = {
    "RMS norm": _rmsnorm,
    "add and RMS norm": _fused_add_rmsnorm,
    "SiLU gate": _silu_and_mul,
    "top-k top-p sampling": _sampling,
}
