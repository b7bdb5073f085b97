import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.jit.spec import Argument, View
from fi_core.sizes import ceil_div, next_power_of_2

_KERNELS = "fi_dllm.denoise.kernels"
_FIELDS = 4  # of a summary
_MOST_POSITIONS = 64  # that a program ranks at once
_MOST_SUMMARIES = 2048  # that a program merges


class _Tile(NamedTuple):
    """How a program reads its piece of a row. It never depends on the batch, so neither do a request's bits."""

    warps: int = 4
    steps: int = 4
    width: int = 16  # the logits that a thread takes in each step
    merged: int = 4  # the summaries that a thread of the second kernel takes


def _tile(dtype: torch.dtype, vocabulary: int) -> _Tile:
    tile = _Tile(warps=2 * dtype.itemsize)
    return tile._replace(steps=min(tile.steps, next_power_of_2(ceil_div(vocabulary, 32 * tile.warps * tile.width))))


class _Kernels(NamedTuple):
    summarise: Spec
    finish: Spec  # `draw` when sampling
    pieces: int  # of a row
    scratch: int  # the floats for a row
    positions: int  # that one program finishes
    accepts: bool  # whether `finish` applies the rule too


def _optional(dtype: torch.dtype | None, rank: int) -> View | None:
    return None if dtype is None else view(dtype, *[None] * rank, aligned=False)


def _proposal(dtype: torch.dtype | None) -> dict[str, Argument]:
    floats = None if dtype is None else _optional(torch.float32, 2)
    return dict(candidates=_optional(dtype, 2), confidence=floats, entropy=floats)


_RULE: dict[str, Argument] = dict(at_least="int32", limit="float32", done=_optional(torch.bool, 1))


@functools.cache
def _choose(
    arch: int,
    dtype: torch.dtype,
    vocabulary: int,
    positions: int,
    by_entropy: bool | None,
    is_sampled: bool,
    *dtypes: torch.dtype | None,
) -> _Kernels:
    """`by_entropy` is None without a rule. `dtypes` are those of tokens, candidates, temperatures, seeds, offsets."""
    tokens, candidates = dtypes[:2]
    temperatures, seeds, offsets = (_optional(x, 1) for x in dtypes[2:])
    tile = _tile(dtype, vocabulary)
    threads = 32 * tile.warps
    piece = threads * tile.width * tile.steps
    pieces = ceil_div(vocabulary, piece)
    slots = next_power_of_2(pieces)
    is_aligned = vocabulary * dtype.itemsize % 16 == 0
    shared: dict[str, Argument] = dict(
        logits=view(dtype, None, None, vocabulary, aligned=is_aligned),
        tokens=_optional(tokens, 2),
        mask_id="int32",
        summaries=view(torch.float32, None),
    )
    heat: dict[str, Argument] = dict(temperature="float32", temperatures=temperatures)
    sizes = dict(PIECES=pieces, SLOTS=slots)
    shape = dict(THREADS=threads, STEPS=tile.steps, WIDTH=tile.width, VECTOR=16 // dtype.itemsize if is_aligned else 1)
    summarise = Spec(f"{_KERNELS}.summary:summarise", arch, shared | heat, sizes | shape, dict(num_warps=tile.warps))

    fitting = max(1, min(positions, _MOST_POSITIONS, _MOST_SUMMARIES // slots))
    accepts = by_entropy is not None and not is_sampled and fitting == positions
    proposal = _proposal(candidates if accepts else candidates or tokens)
    if is_sampled:
        random: dict[str, Argument] = dict(seed="int64", seeds=seeds, offset="int64", offsets=offsets)
        arguments, constants = shared | heat | random | proposal, sizes | dict(PIECE=piece)
        finish = Spec(f"{_KERNELS}.propose:draw", arch, arguments, constants, dict(num_warps=8))
        return _Kernels(summarise, finish, pieces, _FIELDS * slots, 1, accepts)
    arguments = shared | proposal | (_RULE if accepts else dict.fromkeys(_RULE))
    constants = sizes | dict(POSITIONS=fitting, BY_ENTROPY=bool(accepts and by_entropy))
    warps = min(ceil_div(fitting * max(slots, fitting), 32 * tile.merged), 16)
    finish = Spec(f"{_KERNELS}.propose:finish", arch, arguments, constants, dict(num_warps=warps))
    return _Kernels(summarise, finish, pieces, _FIELDS * slots, fitting, accepts)


@functools.cache
def _choose_accept(arch: int, positions: int, by_entropy: bool, tokens: torch.dtype, candidates: torch.dtype) -> Spec:
    arguments = {"tokens": _optional(tokens, 2), **_proposal(candidates), "mask_id": "int32", **_RULE}
    constants = dict(POSITIONS=positions, BY_ENTROPY=by_entropy)
    return Spec(f"{_KERNELS}.accept:accept", arch, arguments, constants, dict(num_warps=max(1, positions // 8)))  # type: ignore[arg-type]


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
    sampling = temperature, temperatures, seed, seeds, offset, offsets
    denoise_step(gpu, logits, tokens, mask_id, *sampling, 0, None, None, None, candidates, confidence, entropy)  # type: ignore[arg-type]


def denoise_step(
    gpu: Gpu,
    logits: Tensor,
    tokens: Tensor,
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
    done: Tensor,
    candidates: Tensor | None,
    confidence: Tensor | None,
    entropy: Tensor | None,
) -> None:
    requests, block, vocabulary = logits.shape
    is_sampled, by_entropy = temperature > 0 or temperatures is not None, None if done is None else budget is not None
    dtypes = [None if x is None else x.dtype for x in (tokens, candidates, temperatures, seeds, offsets)]
    positions = min(next_power_of_2(block), 2 * _MOST_POSITIONS)
    kernels = _choose(gpu.card.arch, logits.dtype, vocabulary, positions, by_entropy, is_sampled, *dtypes)
    shared = logits, tokens, mask_id, gpu.scratch(logits, requests * block * kernels.scratch)
    gpu.launch(kernels.summarise, (requests * block * kernels.pieces, 1, 1), *shared, temperature, temperatures)
    if kernels.accepts:
        rule = at_least, _limit(threshold, budget), done
        return gpu.launch(kernels.finish, (requests, 1, 1), *shared, candidates, confidence, entropy, *rule)

    if candidates is None or confidence is None or entropy is None:
        candidates = torch.empty_like(tokens)
        confidence, entropy = (torch.empty_like(tokens, dtype=torch.float32) for _ in range(2))
    proposal, grid = (candidates, confidence, entropy), (requests * ceil_div(block, kernels.positions), 1, 1)
    if is_sampled:
        gpu.launch(kernels.finish, grid, *shared, temperature, temperatures, seed, seeds, offset, offsets, *proposal)
    else:
        gpu.launch(kernels.finish, grid, *shared, *proposal, None, None, None)
    if done is not None:
        accept(gpu, tokens, *proposal, mask_id, at_least, threshold, budget, done)
