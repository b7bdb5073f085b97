"""A matrix product to time: its inputs, its cost and the check of its output."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fi_bench.row import Check, Inputs, Row, Setup, draw_size
from fi_core.sizes import ceil_div
from fi_core.testing import assert_matches

FP8 = torch.float8_e4m3fn
FACTOR = 0.25  # of every "fp8" and "nvfp4" operand; a power of two keeps their values exact in 16 bits
# The rows and columns that share a scale.
BLOCKS = {"fp8_1x128": (1, 128), "fp8_128x128": (128, 128), "mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}
# (N, K) of the projections of Qwen3-30B-A3B, DeepSeek-V3, Llama-3.1-8B, gpt-oss and SmolLM2-135M.
MODEL_SHAPES = (
    *((128, 2048), (2048, 4096), (5120, 2048)),
    *((256, 7168), (2112, 7168), (4096, 7168), (7168, 2048)),
    *((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)),
    *((5760, 2880), (2880, 4096)),
    *((3072, 576), (576, 1536)),
)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_PEER_PIECES = 8


class Operand(NamedTuple):
    format: str | None
    data: Tensor
    scales: Tensor  # empty where the format has none; never tiled

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Decoded without the library's help."""
        if self.format is None:
            return self.data.to(dtype)
        if self.data.dtype is torch.uint8:
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=self.data.device)
            values = table[torch.stack([self.data & 15, self.data >> 4], -1).flatten(-2).int()]
        else:
            values = self.data.float()
        if self.format in BLOCKS:
            (rows, columns), scales = BLOCKS[self.format], self.scales
            if scales.dtype is torch.uint8:
                scales = (
                    scales.view(FP8).float() if self.format == "nvfp4" else (scales.int() << 23).view(torch.float32)
                )
            scales = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            values *= scales[..., : values.shape[-2], : values.shape[-1]]
        return (values * FACTOR if self.format in ("fp8", "nvfp4") else values).to(dtype)

    def part(self, index: Any) -> "Operand":
        data = self.data.view(torch.uint8)[index].view(self.data.dtype)
        return Operand(self.format, data, self.scales[index] if self.format in BLOCKS else self.scales)


def column_major(scales: Tensor) -> Tensor:
    """As FP8 engines keep the scales of activations: each column is dense and starts on a 16-byte boundary."""
    *groups, rows, columns = scales.shape
    return scales.new_zeros(*groups, columns, ceil_div(rows, 4) * 4).mT[..., :rows, :].copy_(scales)


def random_operand(format: str | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Inputs:
    def codes(low: int, high: int, *size: int) -> Tensor:
        return torch.randint(low, high, size, dtype=torch.uint8, device=device)

    *groups, rows, columns = shape
    if format in ("mxfp4", "nvfp4"):
        data = codes(0, 256, *groups, rows, columns // 2)
    else:
        data = torch.randn(*shape, dtype=dtype, device=device).to(FP8 if format else dtype)
    if format not in BLOCKS:
        return data, torch.empty(0, device=device)
    size = (*groups, ceil_div(rows, BLOCKS[format][0]), ceil_div(columns, BLOCKS[format][1]))
    if format.startswith("fp8"):
        scales = torch.rand(size, device=device)
        return data, column_major(scales) if format == "fp8_1x128" else scales
    return data, codes(0x30, 0x40, *size) if format == "nvfp4" else codes(124, 127, *size)


def bytes_each(format: str | None) -> float:
    """With byte scales; fp32 scales are too few to count."""
    return {None: 2, "mxfp8": 33 / 32, "mxfp4": 17 / 32, "nvfp4": 9 / 16}.get(format, 1)


@dataclass(frozen=True)
class Product:
    """`x @ w.T`. A set of inputs is x's data and scales, then w's. A grouped call returns each group's rows."""

    m: int
    n: int
    k: int
    x_format: str | None = None
    w_format: str | None = None
    dtype: torch.dtype = torch.bfloat16
    groups: int = 0  # that share the m rows unevenly, each with its own weight
    capacity: int = 0  # if given, x is [groups, capacity, K] and each group fills a part of its room
    gated: bool = False

    @property
    def label(self) -> str:
        return f"g{self.groups} " * bool(self.groups) + f"m{self.m} n{self.n} k{self.k}"

    @cached_property
    def lengths(self) -> list[int]:
        """As a router makes them, whose busiest expert is about three times as likely as its idlest."""
        popularity = [1 + 2 * (group * 7 % self.groups) / self.groups for group in range(self.groups)]
        chosen = random.Random(0).choices(range(self.groups), popularity, k=self.m)
        return [chosen.count(group) for group in range(self.groups)]

    def make_inputs(self, device: torch.device) -> Inputs:
        x_shape = (self.groups, self.capacity, self.k) if self.capacity else (self.m, self.k)
        w_shape = (self.groups, self.n, self.k) if self.groups else (self.n, self.k)
        x = random_operand(self.x_format, x_shape, self.dtype, device)
        return *x, *random_operand(self.w_format, w_shape, self.dtype, device)

    def operands(self, *inputs: Tensor) -> tuple[Operand, Operand]:
        return Operand(self.x_format, *inputs[:2]), Operand(self.w_format, *inputs[2:])

    def split(self, rows: Tensor, rooms: Sequence[int] = ()) -> Iterator[Tensor]:
        """The rows that each group owns, in x or the output. Lazy, so that no call's time includes the views."""
        parts = rows if self.capacity else rows.split_with_sizes(rooms or self.lengths)
        for room, length in zip(parts, self.lengths, strict=True):
            yield room[:length]

    def result(self, *inputs: Tensor, pieces: int = 1, x_dtype: torch.dtype = torch.float32) -> Tensor:
        """In fp32, or with `pieces` of K added up in 16 bits."""

        def multiply(x: Tensor, w: Tensor) -> Tensor:
            if pieces == 1:
                return x @ w.T
            first, *rest = (
                (a @ b.T).to(self.dtype) for a, b in zip(x.chunk(pieces, 1), w.chunk(pieces, 1), strict=True)
            )
            return sum(rest, first)

        x, w = self.operands(*inputs)
        rows = x.values(x_dtype).float()
        if self.groups:
            return torch.cat([multiply(own, w.part(group).values()) for group, own in enumerate(self.split(rows))])
        y = multiply(rows, w.values())
        return functional.silu(y[:, : self.n // 2]) * y[:, self.n // 2 :] if self.gated else y

    def expect(self, *inputs: Tensor, **allowed: Any) -> Check:
        """`allowed` has the options of `result` whose error is tolerated. An fp32 output is held to 16 bits too."""
        exact, baseline = self.result(*inputs), self.result(*inputs, **allowed) if allowed else None
        return lambda output: assert_matches(
            (torch.cat(list(output)) if self.groups else output).to(self.dtype), exact, baseline
        )

    def row(self, group: str, name: str, ours: Setup, **peers: Setup) -> Row:
        weights = sum(map(bool, self.lengths)) if self.groups else 1
        read = self.k * (self.m * bytes_each(self.x_format) + weights * self.n * bytes_each(self.w_format))
        return Row(
            group=group,
            name=f"{name} {self.label}",
            make_inputs=self.make_inputs,
            expect=self.expect,
            ours=ours,
            peers=peers,
            expect_of_peer=dict.fromkeys(peers, lambda *inputs: self.expect(*inputs, pieces=_PEER_PIECES)),
            nbytes=read + self.m * self.n * (1 if self.gated else 2),
            flops=2 * self.m * self.n * self.k,
            fp8_flops=all(str(format).startswith("fp8") for format in (self.x_format, self.w_format)),
        )


def draw_shape(rng: random.Random, k_step: int = 1) -> tuple[int, int, int]:
    """M, N and K. Three in four calls of recorded serving runs are decode steps."""
    n, k = rng.choice([(n, k) for n, k in MODEL_SHAPES if k % k_step == 0])
    return draw_size(rng, 1, 256) if rng.random() < 0.75 else draw_size(rng, 257, min(16384, 2**26 // n)), n, k
