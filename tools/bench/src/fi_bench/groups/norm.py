"""The norm and the activation between a layer's matrix products."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from fi_bench.row import Call, Check, Row, draw_dtype, draw_size, dtype_label, ours_and_flashinfer, random_inputs
from fi_core.testing import assert_matches

HIDDEN_SIZES = (576, 896, 2048, 2880, 3584, 4096, 5120, 7168, 8192)
MLP_SIZES = (768, 1536, 4864, 8192, 11008, 14336, 18944, 28672)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps=1e-6)


def matches(formula: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Check:
    """Holds an output to `formula` in fp32, with the formula's own error in the inputs' precision as the measure."""
    exact, baseline = formula(*(tensor.float() for tensor in inputs)), formula(*inputs)
    return lambda output: assert_matches(output, exact, baseline)


def fused_add_rmsnorm(tokens: int, hidden: int, dtype: torch.dtype = torch.bfloat16) -> Row:
    def setup(library: Any, device: torch.device) -> Call:
        def call(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            library.fused_add_rmsnorm(x, residual, weight)
            return x, residual

        return call

    def expect(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Check:
        checks = matches(lambda x, r, w: rms_norm(x + r, w), x, residual, weight), matches(torch.add, x, residual)

        def check_both(outputs: tuple[torch.Tensor, torch.Tensor]) -> None:
            for check, output in zip(checks, outputs, strict=True):
                check(output)

        return check_both

    return Row(
        group="norm",
        name=f"fused_add_rmsnorm {tokens}x{hidden}",
        make_inputs=random_inputs(dtype, (tokens, hidden), (tokens, hidden), (hidden,)),
        expect=expect,
        **ours_and_flashinfer("fi_core.ops", setup),
        nbytes=4 * tokens * hidden * dtype.itemsize,
    )


def silu_and_mul(tokens: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Row:
    return Row(
        group="norm",
        name=f"silu_and_mul {tokens}x{width}",
        make_inputs=random_inputs(dtype, (tokens, 2 * width)),
        expect=lambda x: matches(lambda gate, up: functional.silu(gate) * up, *x.chunk(2, dim=-1)),
        **ours_and_flashinfer("fi_core.ops", lambda library, device: library.silu_and_mul),
        nbytes=3 * tokens * width * dtype.itemsize,
    )


def rows() -> list[Row]:
    operators = (fused_add_rmsnorm, 4096), (silu_and_mul, 14336)
    return [make_row(tokens, width) for tokens in (1, 128, 16384) for make_row, width in operators]


def _draw(make_row: Callable[..., Row], widths: tuple[int, ...], rng: random.Random) -> Row:
    dtype = draw_dtype(rng)
    row = make_row(draw_size(rng, 1, 16384), rng.choice(widths), dtype)
    return replace(row, name=f"{row.name} {dtype_label(dtype)}")


DRAWS = [partial(_draw, fused_add_rmsnorm, HIDDEN_SIZES), partial(_draw, silu_and_mul, MLP_SIZES)]
