"""The other norms and activations, and those that write FP8 or FP4.

Where FlashInfer has no prebuilt kernel for a whole row, its plain call is followed by our quantiser or by torch's SiLU.
That plain call alone is a yardstick.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fi_gemm
from fi_bench.groups.norm import HIDDEN_SIZES, MLP_SIZES, matches, rms_norm
from fi_bench.row import Call, Check, Inputs, Row, Setup, draw_size, random_inputs, using
from fi_core.formats import dequantize_blocks
from fi_core.sizes import ceil_div, round_up
from fi_core.testing import assert_matches

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
SCALE = 1 / 16  # of FP8 values, for norms of up to 28
CHECKED_ROWS = 64
LARGE = 8192  # tokens


@dataclass(frozen=True)
class Step:
    """A call with a 16-bit result, by the name that we share with FlashInfer."""

    name: str
    formula: Callable[..., Tensor]
    adds: bool = False  # takes a residual, and leaves its result in the input
    is_gated: bool = False
    is_layernorm: bool = False

    def inputs(self, shape: Sequence[int], device: torch.device) -> Inputs:
        *rows, width = shape
        if self.is_gated:
            return random_inputs(BF16, (*rows, 2 * width))(device)
        features = random_inputs(torch.float32 if self.is_layernorm else BF16, *[(width,)] * (1 + self.is_layernorm))
        return *random_inputs(BF16, *[tuple(shape)] * (1 + self.adds))(device), *features(device)

    def setup(self, library: Any, device: torch.device) -> Call:
        function = getattr(library, self.name)

        def in_place(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
            function(x, residual, weight)
            return x

        return in_place if self.adds else function

    def expect(self, *inputs: Tensor) -> Check:
        check = matches(self.formula, *map(_sampled, inputs))
        return lambda output: check(_sampled(output))

    def exact(self, *inputs: Tensor) -> Tensor:
        return self.formula(*(_sampled(x).float() for x in inputs))


def _sampled(x: Tensor) -> Tensor:
    """Rows from all over a tensor, its last among them."""
    step = ceil_div(len(x), CHECKED_ROWS)
    return x if x.ndim == 1 else x[(len(x) - 1) % step :: step]


def _gate(name: str, curve: Callable[[Tensor], Tensor]) -> Step:
    return Step(name, lambda x: curve(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], is_gated=True)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x.float(), weight.shape, weight, bias, 1e-6).to(x.dtype)


RMS = Step("rmsnorm", rms_norm)
ADD_RMS = Step("fused_add_rmsnorm", lambda x, residual, w: rms_norm(x + residual, w), adds=True)
GEMMA = Step("gemma_rmsnorm", lambda x, w: rms_norm(x, 1 + w))
ADD_GEMMA = Step("gemma_fused_add_rmsnorm", lambda x, residual, w: rms_norm(x + residual, 1 + w), adds=True)
LAYER = Step("layernorm", _layer_norm, is_layernorm=True)
RMS_SILU = Step("fused_rmsnorm_silu", lambda x, w: functional.silu(rms_norm(x, w)))
SILU = _gate("silu_and_mul", functional.silu)
GELU = _gate("gelu_and_mul", functional.gelu)
GELU_TANH = _gate("gelu_tanh_and_mul", partial(functional.gelu, approximate="tanh"))


def _row(name: str, step: Step, shape: Sequence[int], out_bytes: float, **contest: Any) -> Row:
    moved = 2 * (3 if step.adds else 2 if step.is_gated else 1) + out_bytes
    return Row(
        group="norm-variants",
        name=f"{name} {'x'.join(map(str, shape))}",
        make_inputs=partial(step.inputs, shape),
        nbytes=moved * torch.Size(shape).numel(),
        **contest,
    )


def plain(step: Step, *shape: int) -> Row:
    ours, peers = using("fi_core.ops", step.setup), {"fi": using("flashinfer", step.setup)}
    return _row(step.name, step, shape, 2, expect=step.expect, ours=ours, peers=peers)


def _followed_by(step: Step, then: Call) -> Setup:
    def setup(library: Any, device: torch.device) -> Call:
        first = step.setup(library, device)
        return lambda *inputs: then(first(*inputs))

    return using("flashinfer", setup)


def with_silu(*shape: int) -> Row:
    peers = {"fi + torch silu": _followed_by(RMS, functional.silu), "(fi alone)": using("flashinfer", RMS.setup)}
    return replace(plain(RMS_SILU, *shape), peers=peers, expect_of_peer={"(fi alone)": RMS.expect})


def to_fp8(step: Step, *shape: int) -> Row:
    def setup(library: Any, device: torch.device) -> Call:
        function, scale = getattr(library, f"{step.name}_quant"), torch.full((1,), SCALE, device=device)

        def call(*inputs: Tensor) -> Tensor:
            out = torch.empty(shape, dtype=FP8, device=device)
            function(out, *inputs, scale)
            return out

        return call

    def expect(*inputs: Tensor) -> Check:
        exact = (step.exact(*inputs) / SCALE).clamp(-448, 448)
        return lambda out: assert_matches(_sampled(out).float(), exact, exact.to(FP8).float())

    ours, peers = using("fi_core.ops", setup), {"fi": using("flashinfer", setup)}
    return _row(f"{step.name}_quant", step, shape, 1, expect=expect, ours=ours, peers=peers)


def _to_blocks(name: str, step: Step, shape: Sequence[int], format: str, setup: Callable[[Any], Call]) -> Row:
    is_fp8 = format == "fp8_1x128"
    ones: dict[torch.device, Tensor] = {}

    def quantize(x: Tensor) -> tuple[Tensor, Tensor | None]:
        scale = None if is_fp8 else ones[x.device]
        result = fi_gemm.quantize(x, format, global_scale=scale, column_major_scales=is_fp8)
        return result.data, result.scales

    def values(output: Sequence[Any]) -> Tensor:
        data, scales = (_sampled(x if is_fp8 else x.view(torch.uint8)) for x in output)
        return dequantize_blocks(data, scales, format)

    def in_two_steps(*inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        ones[inputs[0].device] = inputs[0].new_ones(1, dtype=torch.float32)
        return quantize(step.formula(*inputs))

    def expect(*inputs: Tensor) -> Check:
        # On all rows, which also builds the quantiser's kernel: a peer's call may build nothing.
        exact, baseline = step.exact(*inputs), values(in_two_steps(*inputs))
        return lambda output: assert_matches(values(output), exact, baseline)

    return _row(
        name,
        step,
        shape,
        1 + 4 / 128 if is_fp8 else 9 / 16,
        expect=expect,
        ours=using("fi_core.ops", lambda library, device: setup(library)),
        peers={"fi + our quantize": _followed_by(step, quantize), "(fi alone)": using("flashinfer", step.setup)},
        expect_of_peer={"(fi alone)": step.expect},
        other_kernels=in_two_steps,
    )


def to_fp4(step: Step, *shape: int) -> Row:
    name = "add_rmsnorm_fp4quant" if step.adds else "rmsnorm_fp4quant"
    return _to_blocks(name, step, shape, "nvfp4", lambda library: getattr(library, name))


def _flashinfers_fusion(library: Any, device: torch.device) -> Call:
    """It must also write the 16-bit norm."""

    def call(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        tokens, width = x.shape
        out, scales = (
            torch.empty_like(x, dtype=FP8),
            x.new_empty(width // 128, round_up(tokens, 4), dtype=torch.float32),
        )
        library.fused_add_rmsnorm_fp8_block_quant(out, scales, torch.empty_like(x), x, residual, weight)
        return out, scales.T[:tokens]

    return call


def to_fp8_blocks(step: Step, *shape: int) -> Row:
    def setup(library: Any) -> Call:
        if step.is_gated:
            return partial(library.gated_activation_fp8_blocks, activation=step.name.removesuffix("_and_mul"))
        norm = partial(library.rmsnorm_fp8_blocks, gemma=step in (GEMMA, ADD_GEMMA))
        return (lambda x, residual, weight: norm(x, weight, residual=residual)) if step.adds else norm

    row = _to_blocks(f"{step.name} to fp8_1x128", step, shape, "fp8_1x128", setup)
    if step is ADD_RMS and shape[-1] % 256 == 0:
        return replace(row, peers={"fi": using("flashinfer", _flashinfers_fusion), **row.peers})
    return row


NORMS: list[Callable[..., Row]] = [
    *(partial(plain, step) for step in (GEMMA, ADD_GEMMA, LAYER)),
    *(partial(make_row, step) for make_row in (to_fp8, to_fp4) for step in (RMS, ADD_RMS)),
    with_silu,
]
GATES: list[Callable[..., Row]] = [partial(plain, GELU), partial(plain, GELU_TANH)]


def rows() -> list[Row]:
    sized = [(make_row, (4096,)) for make_row in NORMS] + [(make_row, (14336,)) for make_row in GATES]
    fusions = (RMS, 7168), (ADD_RMS, 7168), (ADD_GEMMA, 4096), (SILU, 14336)
    return [
        *(make_row(tokens, *row) for make_row, row in sized for tokens in (16, LARGE)),
        *(plain(RMS, tokens, 32, 128) for tokens in (16, LARGE)),
        *(to_fp8_blocks(step, tokens, width) for step, width in fusions for tokens in (1, 16, 128)),
        to_fp8_blocks(ADD_RMS, LARGE, 7168),
        to_fp8_blocks(SILU, LARGE, 14336),
    ]


def _draw(makers: Sequence[Callable[..., Row]], widths: Sequence[int], rng: random.Random) -> Row:
    return rng.choice(makers)(draw_size(rng, 1, LARGE), rng.choice(widths))


DRAWS = [
    partial(_draw, [*NORMS, *(partial(to_fp8_blocks, step) for step in (RMS, GEMMA))], HIDDEN_SIZES),
    partial(_draw, [partial(to_fp8_blocks, step) for step in (ADD_RMS, ADD_GEMMA)], HIDDEN_SIZES),
    partial(_draw, [*GATES, *(partial(to_fp8_blocks, step) for step in (SILU, GELU_TANH))], MLP_SIZES),
    partial(_draw, [partial(plain, GEMMA), partial(plain, LAYER), with_silu], HIDDEN_SIZES),
]
