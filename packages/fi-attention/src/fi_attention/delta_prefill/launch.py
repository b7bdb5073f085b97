"""The stages: solve every chunk; if sequences are split, summarize and link their segments; then scan the segments."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fi_attention.delta_prefill.schedule import FACTORS, ROWS, UNSPLIT, Heads, schedule, stages
from fi_core import Card, Gpu, Spec, view
from fi_core.jit.spec import LONG, Argument
from fi_core.sizes import ceil_div

_KERNELS = "fi_attention.delta_prefill.kernels"
_LINKED_ROWS = 16
_SOLVER_REGISTERS = 168  # three blocks on an SM, which hide each other's chains of products


class _Specs(NamedTuple):
    solve: Spec
    summarize: Spec
    link: Spec
    scan: Spec


def _loose(dtype: torch.dtype | None, *shape: int | None) -> Argument:
    return view(dtype, *shape, aligned=False) if dtype else None


@functools.cache
def _specs(
    card: Card, heads: Heads, chunk: int, rows: int, is_split: bool, normalize: bool, *dtypes: torch.dtype | None
) -> _Specs:
    dtype, g, beta, a_log, dt_bias, *indices, initial, final, saved = dtypes
    cu_seqlens, reads, writes, checkpoint_starts, checkpoint_slots = (_loose(x, None) for x in indices)
    state = heads.total, heads.value_size, heads.key_size
    initial_state, final_state, checkpoints = (view(x, None, *state) if x else None for x in (initial, final, saved))
    q, k = view(dtype, None, heads.q, heads.key_size), view(dtype, None, heads.k, heads.key_size)
    v, output = view(dtype, None, heads.v, heads.value_size), view(dtype, None, heads.total, heads.value_size)
    summaries = view(torch.float32, None, *heads.summary)
    solved: dict[str, Argument] = dict(
        cu_seqlens=cu_seqlens,
        matrices=view(dtype, None, heads.total, 2 * chunk),
        factors=view(torch.float32, LONG),
    )
    start: dict[str, Argument] = dict(initial_state=initial_state, slots=reads)

    solve = Spec(
        f"{_KERNELS}.chunks:solve_chunks",
        card.arch,
        dict(
            q=q, k=k, g=_loose(g, None, heads.total), beta=_loose(beta, None, heads.total),
            A_log=_loose(a_log, heads.total), dt_bias=_loose(dt_bias, heads.total), **solved, output=output,
            errors="int64", scale="float32",
        ),
        dict(CHUNK=chunk, KEYS=heads.keys, NORMALIZE=normalize),
        dict(maxnreg=_SOLVER_REGISTERS) if card.arch >= 90 else {},
    )  # fmt: skip
    summarize = Spec(
        f"{_KERNELS}.segments:summarize_segments",
        card.arch,
        dict(k=k, v=v, **solved, summaries=summaries, step="int32"),
        dict(ROWS=ROWS, STAGES=3),
    )
    link = Spec(
        f"{_KERNELS}.segments:link_segments",
        card.arch,
        dict(cu_seqlens=cu_seqlens, **start, summaries=summaries, errors="int64", tokens="int32", step="int32"),
        dict(ROWS=_LINKED_ROWS, STAGES=3 if card.shared_bytes > 200_000 else 1),
        dict(num_warps=8),
    )
    scan = Spec(
        f"{_KERNELS}.scan:scan_segments",
        card.arch,
        dict(
            q=q, k=k, v=v, **solved, summaries=summaries if is_split else None, **start, write_slots=writes,
            checkpoint_starts=checkpoint_starts, checkpoint_slots=checkpoint_slots, output=output,
            final_state=final_state, checkpoints=checkpoints, errors="int64", step="int32", every="int32",
        ),
        dict(ROWS=rows, KEYS=heads.keys, STAGES=stages(card, heads, chunk, rows)),
        dict(num_warps=4 * rows // ROWS),
    )  # fmt: skip
    return _Specs(solve, summarize, link, scan)


def delta_prefill(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    A_log: Tensor | None,  # noqa: N803
    dt_bias: Tensor | None,
    cu_seqlens: Tensor,
    initial_state: Tensor | None,
    slots: Tensor | None,
    write_slots: Tensor | None,
    checkpoint_starts: Tensor | None,
    checkpoint_slots: Tensor | None,
    checkpoint_every: int,
    scale: float,
    normalize: bool,
    state_dtype: torch.dtype,
    output: Tensor,
    final_state: Tensor | None,
    final_pool: Tensor | None,
    checkpoints: Tensor | None,
) -> None:
    """Final states go to `final_state`, which has `state_dtype` and a row for each sequence, or to `final_pool`."""
    (tokens, q_heads, key_size), (_, v_heads, value_size), sequences = q.shape, v.shape, cu_seqlens.shape[0] - 1
    if not sequences:
        return gpu.run_torch(_pad, output)
    heads = Heads(q_heads, k.shape[1], v_heads, key_size, value_size)
    chunk, rows, step, segments = schedule(gpu.card, heads, tokens, sequences)
    gates, final = (g, beta, A_log, dt_bias), final_state if final_pool is None else final_pool
    indices = slots, write_slots, checkpoint_starts, checkpoint_slots
    dtypes = [None if x is None else x.dtype for x in (*gates, cu_seqlens, *indices, initial_state, final, checkpoints)]
    specs = _specs(gpu.card, heads, chunk, rows, step != UNSPLIT, normalize, q.dtype, *dtypes)
    for name, x in ("v", v), ("initial_state", initial_state), ("final states", final), ("checkpoints", checkpoints):
        if x is not None and x.device != q.device:  # the scan would find it only after padding rows were written
            raise ValueError(f"{name} is on another device")

    count, errors, summaries = heads.total, gpu.error_record("gated_delta_prefill"), None
    matrices = q.new_empty((tokens, count, 2 * chunk))
    solved = cu_seqlens, matrices, gpu.scratch(q, count * FACTORS * tokens + chunk)
    gpu.launch(specs.solve, ((tokens // chunk + sequences) * count, 1, 1), q, k, *gates, *solved, output, errors, scale)
    if step != UNSPLIT:
        summaries = gpu.scratch(q, segments * math.prod(heads.summary)).view(segments, *heads.summary)
        gpu.launch(specs.summarize, (ceil_div(heads.summary[1], ROWS), count, segments), k, v, *solved, summaries, step)
        grid = ((heads.summary[1] - heads.keys) // _LINKED_ROWS, count, sequences)
        gpu.launch(specs.link, grid, cu_seqlens, initial_state, slots, summaries, errors, tokens, step)
    gpu.launch(
        specs.scan, (segments * count * ceil_div(value_size, rows), 1, 1), q, k, v, *solved, summaries, initial_state,
        *indices, output, final, checkpoints, errors, step, checkpoint_every,
    )  # fmt: skip


def _pad(output: Tensor) -> None:
    output.zero_()
