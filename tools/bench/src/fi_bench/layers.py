"""A mixture-of-experts layer to time: its weights, its routing, its cost and the check of its output."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fi_bench.products import FP8, Operand, bytes_each, random_operand
from fi_bench.row import Check, Inputs, Row, Setup
from fi_core.testing import assert_matches

SCALE = 2.5  # of the routing weights, where experts are in groups
ALPHA, BETA, LIMIT = 1.702, 1.0, 7.0  # gpt-oss's
_SKEW = 0.5  # the spread of the experts' mean logits, at which the busiest gets four to eight times its share
_CHECKED_TOKENS = 12


@dataclass(frozen=True)
class Model:
    """The first `held` of a layer's experts. With `groups`, it routes as DeepSeek-V3 does and keeps half of them."""

    name: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    held: int
    format: str | None = None
    groups: int | None = None
    is_biased: bool = False  # as gpt-oss, with its activation too
    dtype: torch.dtype = torch.bfloat16

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Ids and weights, without the library's help."""
        if self.groups is None:
            best, ids = logits.topk(self.top_k)
            return ids, best.softmax(-1)
        scores = logits.sigmoid().view(len(logits), self.groups, -1)
        dropped = scores.topk(2).values.sum(-1, keepdim=True).topk(self.groups // 2, 1, largest=False).indices
        best, ids = scores.scatter(1, dropped.expand(-1, -1, scores.shape[2]), 0).flatten(1).topk(self.top_k)
        return ids, SCALE * best / best.sum(-1, keepdim=True)


class Weights(NamedTuple):
    w1: Operand  # up rows first
    w2: Operand
    b1: Tensor | None
    b2: Tensor | None


def weights_of(model: Model, device: torch.device) -> Weights:
    """Gigabytes, so a model's rows share them. The check and the contenders must get the same ones."""
    return _random_weights(model, torch.empty(0, device=device).device)  # "cuda" and "cuda:0" are unequal keys


@functools.lru_cache(maxsize=1)
def _random_weights(model: Model, device: torch.device) -> Weights:
    def weight(rows: int, depth: int) -> Operand:
        """Small enough that few results reach gpt-oss's limit."""
        data, scales = random_operand(model.format, (model.held, rows, depth), model.dtype, device)
        if model.format == "mxfp4":
            scales -= 5
        else:
            (scales if model.format else data).mul_(depth**-0.5)
        return Operand(model.format, data, scales)

    def bias(rows: int) -> Tensor | None:
        return torch.randn(model.held, rows, device=device) if model.is_biased else None

    rows = 2 * model.inner
    return Weights(weight(rows, model.hidden), weight(model.hidden, model.inner), bias(rows), bias(model.hidden))


@functools.cache
def _logits_and_loads(model: Model, tokens: int, is_skewed: bool) -> tuple[Tensor, Tensor]:
    """On the CPU, with each held expert's count of tokens. At least one has some."""
    generator, loads = torch.Generator().manual_seed(0), torch.zeros(1)
    while not loads.any():
        logits = torch.randn(tokens, model.experts, generator=generator)
        logits += is_skewed * _SKEW * torch.randn(model.experts, generator=generator)
        loads = model.route(logits)[0].flatten().bincount(minlength=model.experts)[: model.held]
    return logits, loads


def _as_multiplied(model: Model, x: Tensor) -> Tensor:
    """Rounded as a product's input is."""
    x = x.to(model.dtype).float()
    if model.format != "fp8_128x128":
        return x
    blocks = x.view(len(x), -1, 128)
    scales = blocks.abs().amax(-1, keepdim=True) / torch.finfo(FP8).max
    return ((blocks / scales).to(FP8).float() * scales).flatten(1)


def _results(model: Model, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32, and with every step rounded."""
    w1, w2, b1, b2 = weights_of(model, x.device)
    ids, shares = model.route(logits)
    exact, rounded = torch.zeros(2, *x.shape, device=x.device)
    for expert in set(ids[ids < model.held].tolist()):
        first, second = w1.part(expert).values(), w2.part(expert).values()
        share = (shares * (ids == expert)).sum(-1, keepdim=True)
        for total, dtype in ((exact, torch.float32), (rounded, model.dtype)):
            feed = Tensor.float if total is exact else functools.partial(_as_multiplied, model)
            y = feed(x) @ first.T + (0 if b1 is None else b1[expert])
            up, gate = y.to(dtype).float().chunk(2, -1)
            if model.is_biased:
                up, gate = up.clamp(-LIMIT, LIMIT) + BETA, gate.clamp(max=LIMIT)
            inner = up * gate * torch.sigmoid(ALPHA * gate if model.is_biased else gate)
            y = feed(inner) @ second.T + (0 if b2 is None else b2[expert])
            total += share.to(dtype).float() * y.to(dtype).float()
    return exact, rounded.to(model.dtype)


def layer(group: str, name: str, model: Model, tokens: int, is_skewed: bool, ours: Setup, **peers: Setup) -> Row:
    """A set of inputs is hidden states and logits. Each set has the same loads, moved on to other experts."""
    logits, loads = _logits_and_loads(model, tokens, is_skewed)
    shifts = itertools.count()

    def make_inputs(device: torch.device) -> Inputs:
        moved = logits.to(device).view(tokens, model.groups or 1, -1).roll(next(shifts), -1).flatten(1)
        return torch.randn(tokens, model.hidden, dtype=model.dtype, device=device), moved

    def expect(x: Tensor, logits: Tensor) -> Check:
        sample = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS), device=x.device).long()
        exact, rounded = _results(model, x[sample], logits[sample])
        return lambda output: assert_matches(output.view(x.shape)[sample], exact, rounded)

    size = 3 * model.hidden * model.inner
    return Row(
        group=group,
        name=name,
        make_inputs=make_inputs,
        expect=expect,
        ours=ours,
        peers=peers,
        nbytes=int(loads.count_nonzero()) * size * bytes_each(model.format),
        flops=2 * int(loads.sum()) * size,
        fp8_flops=model.format == "fp8_128x128",
        picks_weights=True,
    )
