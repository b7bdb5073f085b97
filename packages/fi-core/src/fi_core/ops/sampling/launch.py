import functools

import torch
from torch import Tensor

from fi_core.checks import MAX_VOCABULARY, check_size
from fi_core.gpu import Gpu
from fi_core.jit.spec import Spec, View, view
from fi_core.ops.resident.launch import SAMPLE
from fi_core.ops.sampling.reference import GROUP, refuse_nan
from fi_core.sizes import ceil_div

_DRAWS_PER_LAUNCH = 4096  # bounds the scratch, at 128 bytes for each token of the vocabulary
OPTIONS = dict(num_warps=8)  # the kernels' THREADS


def rows_view(dtype: torch.dtype, vocabulary: int) -> View:
    return view(dtype, None, vocabulary, aligned=vocabulary * dtype.itemsize % 16 == 0)


def vector_view(dtype: torch.dtype | None) -> View | None:
    return None if dtype is None else view(dtype, None, aligned=False)


@functools.cache
def _choose(arch: int, dtype: torch.dtype, vocabulary: int, has_mask: bool, *vectors: torch.dtype | None) -> Spec:
    check_size("logits or probs", vocabulary, "columns", MAX_VOCABULARY)
    indices, temperatures, top_ks, top_ps, min_ps, seeds, offsets, out, valid, logprobs = map(vector_view, vectors)
    groups = ceil_div(vocabulary, GROUP)
    return Spec(
        "fi_core.ops.sampling.kernels.sample:sample",
        arch,
        dict(
            logits=rows_view(dtype, vocabulary),
            indices=indices,
            from_probs="int32",
            mask=view(torch.int32, None, ceil_div(vocabulary, 32), aligned=False) if has_mask else None,
            temperature="float32",
            temperatures=temperatures,
            top_k="int64",
            top_ks=top_ks,
            top_p="float32",
            top_ps=top_ps,
            min_p="float32",
            min_ps=min_ps,
            joint="int32",
            seed="int64",
            seeds=seeds,
            offset="int64",
            offsets=offsets,
            out=out,
            valid=valid,
            logprobs=logprobs,
            scratch=view(torch.float32, None),
            first_draw="int32",
            errors="int64",
        ),
        constants=dict(GROUPS=groups),
        options=OPTIONS,
    )


def sample(
    gpu: Gpu,
    logits: Tensor,
    indices: Tensor | None,
    from_probs: bool,
    mask: Tensor | None,
    temperature: float,
    temperatures: Tensor | None,
    top_k: int,
    top_ks: Tensor | None,
    top_p: float,
    top_ps: Tensor | None,
    min_p: float,
    min_ps: Tensor | None,
    joint: bool,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
    check_nan: bool,
    out: Tensor,
    valid: Tensor | None,
    logprobs: Tensor | None,
) -> None:
    if check_nan:
        refuse_nan(logits, from_probs)
    vocabulary, draws = logits.shape[1], out.numel()
    if not draws:
        return
    settings = temperature, temperatures, top_k, top_ks, top_p, top_ps, min_p, min_ps, int(joint)
    stream, errors = (seed, seeds, offset, offsets), gpu.error_record("sample")
    outputs = out, valid if valid is None else valid.view(torch.uint8), logprobs
    if SAMPLE.try_launch(
        gpu, draws, logits, indices, mask, *settings, *stream, *outputs, errors, from_probs=from_probs
    ):
        return
    vectors = indices, temperatures, top_ks, top_ps, min_ps, seeds, offsets, out, valid, logprobs
    dtypes = [None if x is None else x.dtype for x in vectors]
    spec = _choose(gpu.card.arch, logits.dtype, vocabulary, mask is not None, *dtypes)
    scratch = gpu.scratch(logits, min(draws, _DRAWS_PER_LAUNCH) * 2 * ceil_div(vocabulary, GROUP))
    arguments = logits, indices, int(from_probs), mask, *settings, *stream, out, valid, logprobs
    for first in range(0, draws, _DRAWS_PER_LAUNCH):
        gpu.launch(spec, (min(draws - first, _DRAWS_PER_LAUNCH), 1, 1), *arguments, scratch, first, errors)
