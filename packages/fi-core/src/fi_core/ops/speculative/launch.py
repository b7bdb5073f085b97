import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fi_core.checks import MAX_HELD, MAX_VOCABULARY, check_size
from fi_core.gpu import Gpu
from fi_core.jit.spec import LONG, Argument, Spec, view
from fi_core.ops.sampling.reference import GROUP
from fi_core.sizes import ceil_div, next_power_of_2

_KERNELS = "fi_core.ops.speculative.kernels.chain"
_GROUPS_IN_PIECE = 16


class _Kernels(NamedTuple):
    judge: Spec
    redraw: Spec
    pieces: int  # the programs that judge a request
    masses: int  # floats of scratch for a request


@functools.cache
def _choose(
    arch: int,
    drafts: int,
    vocabulary: int,
    draft_dtype: torch.dtype,
    id_dtype: torch.dtype,
    target_dtype: torch.dtype,
    *vectors: torch.dtype | None,
) -> _Kernels:
    check_size("draft_probs", vocabulary, "columns", MAX_VOCABULARY)
    check_size("target_probs", drafts + 1, "positions", MAX_HELD)
    draft, target = (
        view(dtype, None, None, vocabulary, aligned=vocabulary * dtype.itemsize % 16 == 0)
        for dtype in (draft_dtype, target_dtype)
    )
    accepted, emitted, seeds, offsets = (x if x is None else view(x, None, aligned=False) for x in vectors)
    new_counter, masses = view(torch.int32, None, aligned=False), view(torch.float32, LONG)
    shared: dict[str, Argument] = dict(
        seed="int64", seeds=seeds, offset="int64", offsets=offsets, tokens=view(torch.int32, None, None, aligned=False)
    )
    pieces = ceil_div(vocabulary, _GROUPS_IN_PIECE * GROUP)
    groups = pieces * _GROUPS_IN_PIECE
    constants = dict(POSITIONS=max(next_power_of_2(drafts + 1), 32), GROUP=GROUP, GROUPS=groups)
    judge = Spec(
        f"{_KERNELS}:judge",
        arch,
        dict(
            draft_probs=draft,
            draft_token_ids=view(id_dtype, None, None, aligned=False),
            target_probs=target,
            accepted_before=accepted,
            emitted_before=emitted,
            **shared,
            accepted=accepted or new_counter,
            emitted=emitted or new_counter,
            masses=masses,
            errors="int64",
        ),
        constants | dict(PIECES=pieces),
        dict(num_warps=4),
    )
    arguments = dict(draft_probs=draft, target_probs=target, **shared, masses=masses)
    constants |= dict(LANES=next_power_of_2(groups))
    return _Kernels(
        judge, Spec(f"{_KERNELS}:redraw", arch, arguments, constants, dict(num_warps=8)), pieces, 2 * groups
    )


def verify_chain(
    gpu: Gpu,
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    accepted_before: Tensor | None,
    emitted_before: Tensor | None,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
    tokens: Tensor,
    accepted: Tensor,
    emitted: Tensor,
) -> None:
    """Each counter is its value before, or 0, plus this call's count. The two may be one tensor."""
    batch, drafts, vocabulary = draft_probs.shape
    if not batch:
        return
    inputs = draft_probs, draft_token_ids, target_probs, accepted_before, emitted_before
    dtypes = [None if x is None else x.dtype for x in (*inputs, seeds, offsets)]
    kernels = _choose(gpu.card.arch, drafts, vocabulary, *dtypes)
    masses, stream = gpu.scratch(draft_probs, batch * kernels.masses), (seed, seeds, offset, offsets)
    outputs = tokens, accepted, emitted, masses, gpu.error_record("verify_chain")
    gpu.launch(kernels.judge, (batch * kernels.pieces, 1, 1), *inputs, *stream, *outputs)
    gpu.launch(kernels.redraw, (batch, 1, 1), draft_probs, target_probs, *stream, tokens, masses)
