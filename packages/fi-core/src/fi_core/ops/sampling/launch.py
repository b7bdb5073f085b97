import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fi_core.gpu import Gpu
from fi_core.jit.spec import Spec, View, view
from fi_core.ops.sampling.reference import refuse_nan
from fi_core.sizes import ceil_div, next_power_of_2

_KERNELS = "fi_core.ops.sampling.kernels.sample"
_MOST_GROUPS = 2048  # a large vocabulary gets over half as many, so any k up to 1024 has a shortlist
_SHORTLIST = 8192
_SUMMARY_TILE = 2048
_DRAWS_PER_LAUNCH = 1024  # bounds the scratch, at 40 MiB


class _Kernels(NamedTuple):
    summarise: Spec
    draw: Spec
    groups: int  # in a row, with padding
    pieces: int  # the programs that summarise a row


@functools.cache
def _choose(arch: int, dtype: torch.dtype, vocabulary: int, joint: bool, *vectors: torch.dtype | None) -> _Kernels:
    group = next_power_of_2(ceil_div(vocabulary, _MOST_GROUPS))
    tile = max(_SUMMARY_TILE, 4 * group)
    pieces = ceil_div(vocabulary, tile)
    groups = pieces * tile // group
    summary = view(torch.float32, None, groups)
    logits = view(dtype, None, vocabulary, aligned=vocabulary * dtype.itemsize % 16 == 0)
    shared: dict[str, View | None] = dict(logits=logits, maxima=summary, masses=summary if joint else None)
    indices, top_ks, top_ps, seeds, offsets = (x if x is None else view(x, None, aligned=False) for x in vectors)
    summarise = Spec(f"{_KERNELS}:summarise", arch, shared, dict(GROUP=group, GROUPS=tile // group), dict(num_warps=4))
    draw = Spec(
        f"{_KERNELS}:draw",
        arch,
        dict(
            **shared,
            indices=indices,
            top_k="int64",
            top_ks=top_ks,
            top_p="float32",
            top_ps=top_ps,
            seed="int64",
            seeds=seeds,
            offset="int64",
            offsets=offsets,
            scratch=view(torch.int32, None, _MOST_GROUPS + _SHORTLIST),
            out=indices or view(torch.int32, None, aligned=False),
            first_draw="int32",
            errors="int64",
        ),
        constants=dict(GROUP=group, MOST_GROUPS=_MOST_GROUPS),
        # Eight warps are the kernel's THREADS. 128 registers fit two programs on an SM, but narrow loads need more.
        options=dict(num_warps=8, maxnreg=128 if logits.aligned else 255),
    )
    return _Kernels(summarise, draw, groups, pieces)


def sample(
    gpu: Gpu,
    logits: Tensor,
    indices: Tensor | None,
    top_k: int,
    top_ks: Tensor | None,
    top_p: float,
    top_ps: Tensor | None,
    joint: bool,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
    check_nan: bool,
    out: Tensor,
) -> None:
    if check_nan:
        refuse_nan(logits)
    (rows, vocabulary), draws = logits.shape, out.numel()
    if not draws:
        return
    vectors = [None if x is None else x.dtype for x in (indices, top_ks, top_ps, seeds, offsets)]
    summarise, draw, groups, pieces = _choose(gpu.card.arch, logits.dtype, vocabulary, joint, *vectors)
    maxima = logits.new_empty(rows, groups, dtype=torch.float32)
    masses = torch.empty_like(maxima) if joint else None
    gpu.launch(summarise, (rows * pieces, 1, 1), logits, maxima, masses)

    scratch = logits.new_empty(min(draws, _DRAWS_PER_LAUNCH), _MOST_GROUPS + _SHORTLIST, dtype=torch.int32)
    settings = top_k, top_ks, top_p, top_ps, seed, seeds, offset, offsets
    errors = gpu.error_record("sample")
    for first in range(0, draws, _DRAWS_PER_LAUNCH):
        grid = (min(draws - first, _DRAWS_PER_LAUNCH), 1, 1)
        gpu.launch(draw, grid, logits, maxima, masses, indices, *settings, scratch, out, first, errors)
