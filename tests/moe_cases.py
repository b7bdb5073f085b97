"""Layers of experts with known results: the definition in float64, on operands that gemm_cases decodes.

On Hopper each form compiles two kernels for each height of tile, so tests share a few of both.
"""

import math
from typing import NamedTuple

import torch

from fi_core.gpu import gpu_finder
from fi_core.testing import assert_matches
from fi_gemm import Quantized
from fi_moe import Routing, moe, prepare_experts
from gemm_cases import BF16, E4M3, FP16, FP32, random_codes, real_values, surrounded

MID_SCALE = 8.0


class Form(NamedTuple):
    """Everything about a layer but its sizes."""

    weights: str | None = None
    hidden: str | None = None
    dtype: torch.dtype = BF16
    activation: str = "swiglu"
    pairing: str = "up_first"
    bias: torch.dtype | None = None
    is_shaped: bool = False  # with alpha, beta and limit

    def __str__(self):
        pairs = zip(self._fields, self, Form(), strict=True)
        return (
            "-".join(f"{name}_{mine}".replace("torch.", "") for name, mine, usual in pairs if mine != usual) or "bf16"
        )


PLAIN = Form()
DEEPSEEK = Form("fp8_128x128")
GPT_OSS = Form("mxfp4", pairing="alternating", bias=BF16, is_shaped=True)


def rounded(x, dtype):
    most = torch.finfo(dtype).max
    return x.clamp(-most, most).to(dtype).double()


def in_fp8_blocks(x):
    """Each 128 elements of a row share the fp32 scale that maps the largest to 448."""
    blocks = []
    for block in x.float().split(128, -1):
        scale = block.abs().amax(-1, keepdim=True).cpu().div(448).to(x.device)  # a GPU would multiply by 1 / 448
        blocks.append(rounded(block / scale.clamp(min=1e-37), E4M3) * scale)
    return torch.cat(blocks, -1)


def activate(y, form, alpha, beta, limit):
    if form.activation == "relu2":
        return y.clamp(min=0) ** 2
    up, gate = y.chunk(2, -1)
    if form.pairing != "up_first":
        gate, up = (up, gate) if form.pairing == "gate_first" else (y[:, ::2], y[:, 1::2])
    if form.activation == "geglu":
        return up * gate * (1 + torch.erf(gate / math.sqrt(2))) / 2
    if form.activation == "geglu_tanh":
        return up * gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2
    gate = gate.clamp(max=limit)
    return gate / (1 + torch.exp(-alpha * gate)) * (up.clamp(-limit, limit) + beta)


class Layer:
    """A rank's random experts, which are those from `first` on."""

    def __init__(self, form, device, count=6, hidden_size=256, intermediate_size=128, first=0, is_summable=False):
        # The interpreter rounds bf16 wrongly.
        is_interpreted = device.type == "cpu" and gpu_finder.get()(torch.empty(0)) is not None
        self.form, self.dtype = form, FP16 if is_interpreted else form.dtype
        self.device, self.count, self.hidden_size, self.first = device, count, hidden_size, first
        self.is_summable = is_summable
        rows = intermediate_size * (1 if form.activation == "relu2" else 2)
        self.w1, self.real_w1 = self.operand(form.weights, count, rows, hidden_size, size=hidden_size**-0.5)
        self.w2, self.real_w2 = self.operand(
            form.weights, count, hidden_size, intermediate_size, size=intermediate_size**-0.5
        )
        self.options = dict(activation=form.activation, pairing=form.pairing, first_expert=first)
        if form.bias:
            for name, width in ("b1", rows), ("b2", hidden_size):
                self.options[name] = torch.randn(count, width).div(2).to(device, form.bias)
        if form.is_shaped:
            for name, least in ("alpha", 1.2), ("beta", 0.5), ("limit", 0.7):
                self.options[name] = (least + torch.rand(count)).to(device)
        if form.hidden == "fp8":
            self.options["intermediate_scale"] = MID_SCALE
        self.prepare()

    def prepare(self):
        self.experts = prepare_experts(self.w1, self.w2, **self.options)

    def operand(self, format, *shape, size=1.0):
        """Random values of about `size`, and the same in float64."""
        has_factor = format in ("fp8", "nvfp4")
        dtype, code_size = E4M3 if format else self.dtype, 1.0 if has_factor else size
        data, scales = random_codes(format, shape, dtype, code_size, self.is_summable, self.device)
        real, factor = real_values(format, data, scales), None
        if has_factor:
            factor = size * (0.5 + torch.rand(shape[0] if len(shape) == 3 else 1, device=self.device))
            real = real * factor.double().view(-1, *[1] * (len(shape) - 1))
        return Quantized(format, data, scales, factor) if format else data, real

    def inputs(self, tokens, top_k=2, experts=None):
        """Hidden states, their values, and a routing over `experts`, by default up to this rank's last."""
        hidden, real = self.operand(self.form.hidden, tokens, self.hidden_size)
        ids = torch.rand(tokens, experts or self.first + self.count).argsort(1)[:, :top_k]
        routing = Routing(ids.to(self.device, torch.int32), torch.rand(tokens, top_k).add(0.1).to(self.device))
        return hidden if self.form.hidden else surrounded(hidden), real, routing

    def out(self, tokens):
        return surrounded(torch.zeros(tokens, self.hidden_size, dtype=self.dtype, device=self.device))

    def slot_results(self, real, ids, rounds):
        """`[tokens, top_k, H]`, unweighted. With `rounds`, each product's result is rounded as the manual says."""
        is_blocked = self.form.weights in ("fp8_1x128", "fp8_128x128")
        real = in_fp8_blocks(real) if is_blocked and not self.form.hidden else real
        results = real.new_zeros(*ids.shape, self.hidden_size)
        for e in range(self.count):
            tokens, slots = (ids.long() == self.first + e).nonzero().T
            b1, b2, alpha, beta, limit = (
                self.options[name][e].double() if name in self.options else default
                for name, default in dict(b1=0, b2=0, alpha=1, beta=0, limit=math.inf).items()
            )
            mid = activate(real[tokens] @ self.real_w1[e].T + b1, self.form, alpha, beta, limit)
            if rounds:
                mid = in_fp8_blocks(rounded(mid, self.dtype)) if is_blocked else rounded(mid, self.dtype)
                mid = rounded(mid * MID_SCALE, E4M3) / MID_SCALE if self.form.hidden == "fp8" else mid
            y = mid @ self.real_w2[e].T + b2
            results[tokens, slots] = rounded(y, self.dtype) if rounds else y
        return results

    def expected(self, real, routing):
        """The exact sum, and the one with every rounding."""
        ids, weights = routing
        weights = weights.double().where((ids >= self.first) & (ids < self.first + self.count), 0)[:, :, None]
        exact, usual = ((self.slot_results(real, ids, rounds) * weights).sum(1) for rounds in (False, True))
        return exact, usual.to(self.dtype)

    def check(self, hidden, real, routing, **options):
        out = moe(hidden, routing, self.experts, out=self.out(len(real)), **options)
        assert_matches(out, *self.expected(real, routing))
        return out


# Each with its tokens, which 6 experts share two at a time. Those with few also run in the interpreter.
CASES = [
    (PLAIN, 12),
    (PLAIN, 257),
    (PLAIN, 2100),
    (Form(dtype=FP16, activation="geglu", pairing="gate_first", bias=FP16), 30),
    (Form(activation="relu2", bias=FP32), 400),
    (Form(pairing="alternating", bias=BF16, is_shaped=True), 12),
    (DEEPSEEK, 12),
    (DEEPSEEK, 257),
    (DEEPSEEK, 2100),
    (Form("fp8_128x128", "fp8_1x128", pairing="gate_first", is_shaped=True), 60),
    (Form("fp8_1x128", activation="relu2"), 30),
    (Form("fp8", "fp8"), 12),
    (Form("fp8", "fp8", activation="geglu_tanh", bias=BF16), 1500),
    (Form("fp8", dtype=FP16, pairing="alternating"), 60),
    (Form("mxfp8", "mxfp8", activation="geglu_tanh"), 120),
    (GPT_OSS, 12),
    (GPT_OSS, 2100),
    (Form("mxfp4", "mxfp8", pairing="gate_first"), 60),
    (Form("nvfp4", activation="relu2"), 12),
    (Form("nvfp4", "nvfp4", bias=FP32), 600),
]
