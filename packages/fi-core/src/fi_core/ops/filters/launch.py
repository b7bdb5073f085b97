import functools

import torch
from torch import Tensor

from fi_core.checks import MAX_COUNT, check_size
from fi_core.gpu import Gpu
from fi_core.jit.spec import Spec
from fi_core.ops.resident.launch import FILTER
from fi_core.ops.sampling.launch import OPTIONS, rows_view, vector_view


@functools.cache
def _choose(
    arch: int, dtype: torch.dtype, out_dtype: torch.dtype, vocabulary: int, form: str, *vectors: torch.dtype | None
) -> Spec:
    check_size("probs" if form == "renorm" else "logits", vocabulary, "columns", MAX_COUNT)
    temperatures, top_ks, top_ps = map(vector_view, vectors)
    return Spec(
        "fi_core.ops.filters.kernels.filter:filter_rows",
        arch,
        dict(
            scores=rows_view(dtype, vocabulary),
            temperature="float32",
            temperatures=temperatures,
            top_k="int64",
            top_ks=top_ks,
            top_p="float32",
            top_ps=top_ps,
            out=rows_view(out_dtype, vocabulary),
        ),
        constants=dict(FORM=form),
        options=OPTIONS,
    )


def filter_rows(
    gpu: Gpu,
    scores: Tensor,
    form: str,
    temperature: float,
    temperatures: Tensor | None,
    top_k: int,
    top_ks: Tensor | None,
    top_p: float,
    top_ps: Tensor | None,
    out: Tensor,
) -> None:
    rows, vocabulary = scores.shape
    arguments = scores, temperature, temperatures, top_k, top_ks, top_p, top_ps, out
    if not rows or FILTER.try_launch(gpu, rows, *arguments, form=form):
        return
    dtypes = [None if x is None else x.dtype for x in (temperatures, top_ks, top_ps)]
    spec = _choose(gpu.card.arch, scores.dtype, out.dtype, vocabulary, form, *dtypes)
    gpu.launch(spec, (rows, 1, 1), *arguments)
