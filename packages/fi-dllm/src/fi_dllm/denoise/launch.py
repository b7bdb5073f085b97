import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.checks import MAX_VOCABULARY, check_size
from fi_core.jit.spec import Argument, View
from fi_core.sizes import ceil_div, next_power_of_2

_KERNELS = "fi_dllm.denoise.kernels"
_FIELDS = 4  # of a summary
_MOST_POSITIONS = 64  # that a program ranks at once
_MOST_SUMMARIES = 2048  # that a program merges
_RULE: dict[str, Argument] = dict(at_least="int32", limit="float32", done=view(torch.bool, None, aligned=False))


class _Call(NamedTuple):
    """What decides the kernels. The number of requests does not, so a request's bits do not depend on its batch."""

    arch: int
    vocabulary: int
    block: int | None  # known only if it is a power of 2 that one program can rank
    positions: int  # the power of 2 that holds the block, unless both are too long for one program
    is_sampled: bool
    has_rule: bool
    by_entropy: bool
    logits: torch.dtype
    tokens: torch.dtype | None
    candidates: torch.dtype | None
    temperatures: torch.dtype | None
    seeds: torch.dtype | None
    offsets: torch.dtype | None


class _Tile(NamedTuple):
    warps: int  # that summarise a piece of a row
    steps: int
    width: int  # the logits that a thread takes in each step
    merged: int  # the summaries that a thread of `finish` takes


class _Kernels(NamedTuple):
    summarise: Spec
    finish: Spec  # `draw`, when sampling
    pieces: int  # of a row
    scratch: int  # the floats for a row
    positions: int  # that one program finishes
    accepts: bool  # whether `finish` applies the rule too


def _tile(dtype: torch.dtype, vocabulary: int) -> _Tile:
    """Pieces of 8192 tokens, 128 bytes for each thread: one block of 32 positions then fills an H100 in one wave."""
    warps, width = 2 * dtype.itemsize, 32 // dtype.itemsize
    return _Tile(warps, min(4, ceil_div(next_power_of_2(vocabulary), 32 * warps * width)), width, merged=4)


def _optional(dtype: torch.dtype | None, rank: int) -> View | None:
    return None if dtype is None else view(dtype, *[None] * rank, aligned=False)


def _proposal(dtype: torch.dtype | None) -> dict[str, Argument]:
    floats = None if dtype is None else _optional(torch.float32, 2)
    return dict(candidates=_optional(dtype, 2), confidence=floats, entropy=floats)


@functools.cache
def _choose(call: _Call) -> _Kernels:
    check_size("logits", call.vocabulary, "columns", MAX_VOCABULARY)
    tile, itemsize = _tile(call.logits, call.vocabulary), call.logits.itemsize
    piece = 32 * tile.warps * tile.steps * tile.width
    pieces = ceil_div(call.vocabulary, piece)
    slots = next_power_of_2(pieces)
    positions = 1 if call.is_sampled else max(1, min(call.positions, _MOST_POSITIONS, _MOST_SUMMARIES // slots))
    accepts = call.has_rule and not call.is_sampled and positions == call.positions

    logits = view(call.logits, None, call.block, call.vocabulary, aligned=call.vocabulary * itemsize % 16 == 0)
    heat: dict[str, Argument] = dict(temperature="float32", temperatures=_optional(call.temperatures, 1))
    proposal = _proposal(call.candidates if accepts else call.candidates or call.tokens)

    def spec(kernel: str, warps: int, arguments: dict[str, Argument], **constants: int) -> Spec:
        first: dict[str, Argument] = dict(
            logits=logits, tokens=_optional(call.tokens, 2), mask_id="int32", summaries=view(torch.float32, None)
        )
        constants |= dict(PIECES=pieces, SLOTS=slots)
        return Spec(f"{_KERNELS}.{kernel}", call.arch, first | arguments, constants, dict(num_warps=warps))

    summarise = spec(
        "summary:summarise",
        tile.warps,
        heat,
        THREADS=32 * tile.warps,
        STEPS=tile.steps,
        WIDTH=tile.width,
        VECTOR=16 // itemsize if logits.aligned else 1,
        WITH_ENTROPY=call.by_entropy or call.candidates is not None,
    )
    if call.is_sampled:
        seeds, offsets = _optional(call.seeds, 1), _optional(call.offsets, 1)
        arguments = dict(heat, seed="int64", seeds=seeds, offset="int64", offsets=offsets)
        finish = spec("propose:draw", 8, arguments | proposal, PIECE=piece)
    else:
        warps = min(ceil_div(positions * max(slots, positions), 32 * tile.merged), 16)
        arguments = proposal | (_RULE if accepts else dict.fromkeys(_RULE))
        finish = spec("propose:finish", warps, arguments, POSITIONS=positions, BY_ENTROPY=accepts and call.by_entropy)
    return _Kernels(summarise, finish, pieces, _FIELDS * slots, positions, accepts)


@functools.cache
def _choose_accept(arch: int, positions: int, by_entropy: bool, tokens: torch.dtype, candidates: torch.dtype) -> Spec:
    arguments = dict(tokens=_optional(tokens, 2), **_proposal(candidates), mask_id="int32", **_RULE)
    constants, warps = dict(POSITIONS=positions, BY_ENTROPY=by_entropy), ceil_div(positions, 32)
    return Spec(f"{_KERNELS}.accept:accept", arch, arguments, constants, dict(num_warps=warps))


def _limit(threshold: float | None, budget: float | None) -> float:
    return budget if budget is not None else math.inf if threshold is None else threshold


def accept(
    gpu: Gpu,
    tokens: Tensor,
    candidates: Tensor,
    confidence: Tensor,
    entropy: Tensor,
    mask_id: int,
    at_least: int,
    threshold: float | None,
    budget: float | None,
    done: Tensor,
) -> None:
    requests, block = tokens.shape
    positions = min(next_power_of_2(block), _MOST_POSITIONS)
    spec = _choose_accept(gpu.card.arch, positions, budget is not None, tokens.dtype, candidates.dtype)
    rule = at_least, _limit(threshold, budget), done
    gpu.launch(spec, (requests, 1, 1), tokens, candidates, confidence, entropy, mask_id, *rule)


def propose(
    gpu: Gpu,
    logits: Tensor,
    tokens: Tensor | None,
    mask_id: int,
    temperature: float,
    temperatures: Tensor | None,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
    candidates: Tensor,
    confidence: Tensor,
    entropy: Tensor,
) -> None:
    """A step with no rule and no `done`."""
    sampling = temperature, temperatures, seed, seeds, offset, offsets
    denoise_step(gpu, logits, tokens, mask_id, *sampling, 0, None, None, None, candidates, confidence, entropy)


def denoise_step(
    gpu: Gpu,
    logits: Tensor,
    tokens: Tensor | None,
    mask_id: int,
    temperature: float,
    temperatures: Tensor | None,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
    at_least: int,
    threshold: float | None,
    budget: float | None,
    done: Tensor | None,
    candidates: Tensor | None,
    confidence: Tensor | None,
    entropy: Tensor | None,
) -> None:
    requests, block, vocabulary = logits.shape
    is_sampled = temperature > 0 or temperatures is not None
    dtypes = [None if x is None else x.dtype for x in (tokens, candidates, temperatures, seeds, offsets)]
    positions = min(next_power_of_2(block), 2 * _MOST_POSITIONS)
    sizes = vocabulary, block if block == positions <= _MOST_POSITIONS else None, positions
    modes = is_sampled, done is not None, budget is not None
    kernels = _choose(_Call(gpu.card.arch, *sizes, *modes, logits.dtype, *dtypes))
    shared = logits, tokens, mask_id, gpu.scratch(logits, requests * block * kernels.scratch)
    gpu.launch(kernels.summarise, (requests * block * kernels.pieces, 1, 1), *shared, temperature, temperatures)
    if kernels.accepts:
        rule = at_least, _limit(threshold, budget), done
        return gpu.launch(kernels.finish, (requests, 1, 1), *shared, candidates, confidence, entropy, *rule)

    if candidates is None or confidence is None or entropy is None:
        candidates = gpu.scratch(logits, requests, block, dtype=dtypes[0] or torch.int32)
        confidence, entropy = gpu.scratch(logits, requests, block), gpu.scratch(logits, requests, block)
    proposal, grid = (candidates, confidence, entropy), (requests * ceil_div(block, kernels.positions), 1, 1)
    if is_sampled:
        gpu.launch(kernels.finish, grid, *shared, temperature, temperatures, seed, seeds, offset, offsets, *proposal)
    else:
        gpu.launch(kernels.finish, grid, *shared, *proposal, None, None, None)
    if tokens is not None and done is not None:
        accept(gpu, tokens, *proposal, mask_id, at_least, threshold, budget, done)
