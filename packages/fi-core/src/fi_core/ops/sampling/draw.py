"""The checks and the operator call behind every sampler."""

import torch
from torch import Generator, Tensor

from fi_core.checks import FLOATS, INDICES, check_shape, check_tensor
from fi_core.memory import allocate
from fi_core.operator import Operator
from fi_core.ops.sampling import launch, reference
from fi_core.ops.sampling.arguments import check_fraction, check_scores, check_seeds, check_top_k, number_or_tensor
from fi_core.sizes import ceil_div

Drawn = Tensor | tuple[Tensor, Tensor]

_sample = Operator("sample", reference=reference.sample, launcher=launch.sample, writes=["out", "valid", "logprobs"])


def draw(
    scores: Tensor,
    from_probs: bool,
    indices: Tensor | None,
    generator: Generator | None,
    seed: int | Tensor | None,
    offset: int | Tensor | None,
    check_nan: bool = False,
    return_valid: bool = False,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    joint: bool = False,
    return_logprobs: bool = False,
) -> Drawn:
    rows, vocabulary = check_scores("probs" if from_probs else "logits", scores)
    draws = rows if indices is None else check_tensor("indices", indices, INDICES, 1)[0]
    if mask is not None:
        check_shape("mask", mask, (torch.int32,), (rows, ceil_div(vocabulary, 32)))
    t, ts = number_or_tensor("temperature", temperature, FLOATS, draws, rows)
    if not 0 <= t <= 1e38:
        raise ValueError(f"temperature is {t}, but must be from 0 to 1e38")
    k, ks = check_top_k(top_k, vocabulary, draws, rows)
    p, ps = check_fraction("top_p", top_p, draws, rows)
    m, ms = check_fraction("min_p", min_p, draws, rows)
    seeds = check_seeds(scores, draws, generator, seed, offset)

    out = allocate(scores, (draws,), torch.int32 if indices is None else indices.dtype)
    valid = allocate(scores, (draws,), torch.bool) if return_valid else None
    logprobs = allocate(scores, (draws,), torch.float32) if return_logprobs else None
    _sample(
        scores, indices, from_probs, mask, t, ts, k, ks, p, ps, m, ms, joint, *seeds, check_nan, out, valid, logprobs
    )
    second = logprobs if valid is None else valid
    return out if second is None else (out, second)
