"""The kernels of a call, from its sizes and dtypes."""

import functools
from typing import NamedTuple

import torch

from fi_attention.delta_prefill.kernels.records import Chunk, Gates, Segment
from fi_attention.delta_prefill.schedule import PREPARED_HEADS, ROWS, Heads, stages
from fi_core import Card, Spec, view
from fi_core.jit.spec import LONG, Argument

LINKED_ROWS = 16
_KERNELS = "fi_attention.delta_prefill.kernels"
_SOLVER_REGISTERS = 168  # three blocks on an SM, which hide each other's chains of products


class Specs(NamedTuple):
    prepare: Spec
    link: Spec
    solve: Spec
    summarize: Spec
    scan: Spec
    fused_summarize: Spec
    fused_scan: Spec


def _loose(dtype: torch.dtype | None, *shape: int | None) -> Argument:
    return view(dtype, *shape, aligned=False) if dtype else None


@functools.cache
def specs_for(
    card: Card, heads: Heads, chunk: int, rows: int, is_split: bool, normalize: bool, *dtypes: torch.dtype | None
) -> Specs:
    dtype, g, beta, a_log, dt_bias, *indices, initial, final, saved = dtypes
    cu_seqlens, reads, writes, checkpoint_starts, checkpoint_slots = (_loose(x, None) for x in indices)
    state = heads.total, heads.value_size, heads.key_size
    initial_state, final_state, checkpoints = (view(x, None, *state) if x else None for x in (initial, final, saved))
    q, k = view(dtype, None, heads.q, heads.key_size), view(dtype, None, heads.k, heads.key_size)
    v, output = view(dtype, None, heads.v, heads.value_size), view(dtype, None, heads.total, heads.value_size)
    gates = view(torch.float32, heads.total, None, len(Gates._fields))
    summaries = view(torch.float32, None, *heads.summary)
    chunks, segments = (_loose(torch.int32, None, len(record._fields)) for record in (Chunk, Segment))
    solved = dict(matrices=view(dtype, None, heads.total, 2 * chunk), factors=view(torch.float32, LONG))
    scanned: dict[str, Argument] = dict(
        chunks=chunks, segments=segments, summaries=summaries if is_split else None, initial_state=initial_state,
        output=output, final_state=final_state, checkpoints=checkpoints,
    )  # fmt: skip
    summarized = dict.fromkeys(scanned) | dict(segments=segments, summaries=summaries)

    def fused(q: Argument, arguments: dict[str, Argument]) -> Spec:
        arguments = dict(q=q, k=k, v=v, gates=gates, **arguments, scale="float32")
        constants = dict(normalize=normalize)
        return Spec(f"{_KERNELS}.hopper.kernel:DeltaPrefill", card.arch, arguments, constants, compiler="cute")

    prepare = Spec(
        f"{_KERNELS}.prepare:prepare_chunks",
        card.arch,
        dict(
            g=_loose(g, None, heads.total), beta=_loose(beta, None, heads.total), A_log=_loose(a_log, heads.total),
            dt_bias=_loose(dt_bias, heads.total), cu_seqlens=cu_seqlens, slots=reads, write_slots=writes,
            checkpoint_starts=checkpoint_starts, checkpoint_slots=checkpoint_slots, gates=gates, chunks=chunks,
            segments=segments, output=output, errors="int64", initial_rows="int32" if initial else None,
            final_rows="int32" if final else None, checkpoint_rows="int32" if saved else None, step="int32",
            every="int32",
        ),
        dict(CHUNK=chunk, HEADS=PREPARED_HEADS),
    )  # fmt: skip
    link = Spec(
        f"{_KERNELS}.link:link_segments",
        card.arch,
        dict(
            cu_seqlens=cu_seqlens, segments=segments, initial_state=initial_state, summaries=summaries, tokens="int32",
            step="int32",
        ),
        dict(ROWS=LINKED_ROWS, STAGES=3 if card.shared_bytes > 200_000 else 1),
        dict(num_warps=8),
    )  # fmt: skip
    solve = Spec(
        f"{_KERNELS}.general.solve:solve_chunks",
        card.arch,
        dict(q=q, k=k, gates=gates, chunks=chunks, **solved, scale="float32"),
        dict(KEYS=heads.keys, NORMALIZE=normalize),
        dict(maxnreg=_SOLVER_REGISTERS) if card.arch >= 90 else {},
    )
    summarize = Spec(
        f"{_KERNELS}.general.scan:summarize_segments",
        card.arch,
        dict(k=k, v=v, **solved, segments=segments, summaries=summaries),
        dict(ROWS=ROWS, STAGES=3),
    )
    scan = Spec(
        f"{_KERNELS}.general.scan:scan_segments",
        card.arch,
        dict(q=q, k=k, v=v, **solved, **scanned, every="int32"),
        dict(ROWS=rows, KEYS=heads.keys, STAGES=stages(card, heads, chunk, rows)),
        dict(num_warps=4 * rows // ROWS),
    )
    return Specs(prepare, link, solve, summarize, scan, fused(None, summarized), fused(q, scanned))
