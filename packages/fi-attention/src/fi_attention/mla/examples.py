"""Example calls of latent attention."""

from functools import partial
from itertools import accumulate

import torch

from fi_attention import Batch, latent_attention
from fi_core.examples import Bound, Example, Inputs

_HEADS, _PAGE_SIZE, _PAGES = 16, 64, 24


def _decode(make: Inputs) -> Bound:
    batch = Batch.paged(make.indices([0, 20, 21, 23]), make.permutation(_PAGES), make.indices([64, 1, 17]))
    q, cache = make.normal(3, _HEADS, 576), make.normal(_PAGES, _PAGE_SIZE, 576)
    return partial(latent_attention, q, cache, batch, scale=192**-0.5)


def _fp8_prefill(make: Inputs) -> Bound:
    q_indptr = make.indices(accumulate([70, 1, 9], initial=0))
    batch = Batch.from_table(make.permutation(_PAGES).view(3, -1), make.indices([70, 500, 33]), q_indptr)
    q, cache = make.normal(80, _HEADS, 320), make.normal(_PAGES, _PAGE_SIZE, 320, dtype=torch.float8_e4m3fn)
    return partial(latent_attention, q, cache, batch, scale=128**-0.5, rope_scale=0.5, causal=True, return_lse=True)


def _sparse(make: Inputs) -> Bound:
    q, cache, *_ = _decode(make).args
    slots = (make.permutation(3 * 512).view(3, -1) - 100).clamp(min=-1)
    return partial(latent_attention, q, cache, slots=slots, scale=192**-0.5)


EXAMPLES: dict[str, Example] = {
    "latent decode": _decode,
    "latent prefill, size 320, FP8 cache": _fp8_prefill,
    "sparse latent attention": _sparse,
}
