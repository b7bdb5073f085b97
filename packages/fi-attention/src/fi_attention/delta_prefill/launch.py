"""The stages: prepare the chunks; if sequences are split, summarize and link their segments; then scan the segments.

Hopper's kernel solves each chunk as it comes to it. The general ones leave that to a stage of its own.
"""

import torch
from torch import Tensor

from fi_attention.delta_prefill.kernels.records import Chunk, Gates, Segment
from fi_attention.delta_prefill.schedule import FACTORS, PREPARED_HEADS, ROWS, UNSPLIT, Heads, can_fuse, schedule
from fi_attention.delta_prefill.specs import LINKED_ROWS, specs_for
from fi_core import Gpu
from fi_core.sizes import ceil_div

_LATE_INPUTS = "k", "v", "initial_state", "final states", "checkpoints"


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
    gating, final = (g, beta, A_log, dt_bias), final_state if final_pool is None else final_pool
    indices, states = (slots, write_slots, checkpoint_starts, checkpoint_slots), (initial_state, final, checkpoints)
    dtypes = [None if x is None else x.dtype for x in (q, *gating, cu_seqlens, *indices, *states)]
    device = q.device
    for index, x in enumerate((k, v, *states)):
        if x is not None and x.device != device:  # the scan would find it only after padding rows were written
            raise ValueError(f"{_LATE_INPUTS[index]} is on another device")
    count, errors = heads.total, gpu.error_record("gated_delta_prefill")
    gates = gpu.scratch(q, count, tokens, len(Gates._fields))

    def run(is_fused: bool) -> bool:
        """False if Hopper's kernel is unavailable, or a view does not suit it."""
        chunk, rows, step, parts = schedule(gpu.card, heads, tokens, sequences, is_fused)
        specs, pieces = specs_for(gpu.card, heads, chunk, rows, step != UNSPLIT, normalize, *dtypes), tokens // chunk
        chunks = gpu.scratch(q, pieces + sequences, len(Chunk._fields), dtype=torch.int32)
        segments, summaries = gpu.scratch(q, parts, len(Segment._fields), dtype=torch.int32), None
        gpu.launch(
            specs.prepare, (pieces + sequences, ceil_div(count, PREPARED_HEADS) + 1, 1), *gating, cu_seqlens, *indices,
            gates, chunks, segments, output, errors, *[x if x is None else x.shape[0] for x in states], step,
            checkpoint_every,
        )  # fmt: skip
        if not is_fused:
            matrices = gpu.scratch(q, tokens, count, 2 * chunk, dtype=q.dtype)
            solved = matrices, gpu.scratch(q, count * FACTORS * tokens + chunk)
            gpu.launch(specs.solve, ((pieces + sequences) * count, 1, 1), q, k, gates, chunks, *solved, scale)
        if step != UNSPLIT:
            _, height, keys = heads.summary
            summaries = gpu.scratch(q, parts, count, height, keys)
            if not is_fused:
                gpu.launch(specs.summarize, (ceil_div(height, ROWS), count, parts), k, v, *solved, segments, summaries)
            elif not gpu.try_launch(
                specs.fused_summarize, (2 * count * parts, 1, 1), None, k, v, gates, None, segments, summaries,
                None, None, None, None, scale,
            ):  # fmt: skip
                return False
            grid = ((height - keys) // LINKED_ROWS, count, sequences)
            gpu.launch(specs.link, grid, cu_seqlens, segments, initial_state, summaries, tokens, step)
        scanned = chunks, segments, summaries, initial_state, output, final, checkpoints
        if is_fused:
            return gpu.try_launch(specs.fused_scan, (parts * count, 1, 1), q, k, v, gates, *scanned, scale)
        grid = (parts * count * ceil_div(value_size, rows), 1, 1)
        gpu.launch(specs.scan, grid, q, k, v, *solved, *scanned, checkpoint_every)
        return True

    if not (tokens and can_fuse(gpu.card, heads) and run(is_fused=True)):
        run(is_fused=False)


def _pad(output: Tensor) -> None:
    output.zero_()
