"""What a benchmark row is, and the helpers that rows are written with."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import torch

Inputs = tuple[torch.Tensor, ...]
Call = Callable[..., Any]
Setup = Callable[[torch.device], Call]
Check = Callable[[Any], None]
Draw = Callable[[random.Random], "Row"]

# Bytes and 16-bit FLOPs per second that well-tuned code sustains; datasheet peaks are out of reach.
CEILINGS = {"h100": (3.0e12, 800e12), "h200": (4.4e12, 800e12)}
FP8_SPEEDUP = 1500 / 800


@dataclass(frozen=True)
class Staged:
    """A call with untimed work for each set of inputs, such as repacking a weight. `stage` returns what is timed."""

    stage: Callable[..., Callable[[], Any]]

    def __call__(self, *inputs: torch.Tensor) -> Any:
        return self.stage(*inputs)()


@dataclass(frozen=True, kw_only=True)
class Row:
    """One problem, and every way to solve it.

    `ours` and each peer do their untimed set-up and return the call to time, which takes one set of inputs.
    `expect` takes a set too, and returns a check that raises AssertionError on a wrong output for it.
    `expect_of_peer` replaces it for a peer that computes in a lower precision, or something else.
    A peer whose label is in parentheses is a yardstick: it is timed and printed, but is never the fastest peer.
    """

    group: str
    name: str
    make_inputs: Callable[[torch.device], Inputs]
    expect: Callable[..., Check]
    ours: Setup
    peers: Mapping[str, Setup]
    expect_of_peer: Mapping[str, Callable[..., Check]] = field(default_factory=dict)
    nbytes: float = 0
    flops: float = 0
    fp8_flops: bool = False
    host_time: bool = False
    host_batch: int | None = None  # the eager calls of a sample, where the usual number would take seconds
    picks_weights: bool = False  # `nbytes` are weights that each set picks from a store that all sets share
    memory_of: tuple[str, ...] = ()  # the contenders whose peak memory is reported
    other_kernels: Call | None = None  # given a set of inputs, launches those of our kernels that only peers need

    @property
    def work(self) -> float:
        """A measure by which to compare rows' sizes on any card."""
        return self.floor_us("h100")

    def through(self, name: str, ours: Setup) -> "Row":
        """The same problem, with our side called by another name."""
        return replace(self, name=f"{self.name} by {name}", ours=ours)

    def floor_us(self, card: str) -> float:
        """The time that memory or the tensor cores need, whichever is longer; 0 on a card of unknown speed."""
        bandwidth, flop_rate = CEILINGS.get(card, (math.inf, math.inf))
        flop_rate *= FP8_SPEEDUP if self.fp8_flops else 1
        return max(self.nbytes / bandwidth, self.flops / flop_rate) * 1e6


def ours_and_flashinfer(module: str, setup: Callable[[Any, torch.device], Call]) -> dict[str, Any]:
    """The `ours` and `peers` of a row that calls our `module` and FlashInfer by the same names."""
    return {"ours": using(module, setup), "peers": {"fi": using("flashinfer", setup)}}


def using(module: str, setup: Callable[..., Call], **options: Any) -> Setup:
    """Hands `module` to `setup`, imported only when the row runs, because a peer may be absent."""
    return lambda device: setup(import_module(module), device, **options)


def random_inputs(dtype: torch.dtype, *shapes: tuple[int, ...]) -> Callable[[torch.device], Inputs]:
    return lambda device: tuple(torch.randn(shape, dtype=dtype, device=device) for shape in shapes)


def draw_size(rng: random.Random, low: int, high: int) -> int:
    """A size whose logarithm is uniform, so that small and large cases come up equally often."""
    return round(low * math.pow(high / low, rng.random()))


def draw_dtype(rng: random.Random) -> torch.dtype:
    return torch.float16 if rng.random() < 0.25 else torch.bfloat16


def dtype_label(dtype: torch.dtype) -> str:
    return {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
