"""Example calls of routing and experts."""

from functools import partial

import torch

from fi_core.examples import Bound, Example, Inputs
from fi_core.formats import quantize_blocks, scale_shape
from fi_gemm import Quantized
from fi_moe.experts import expert_rows, moe
from fi_moe.experts.weights import prepare_experts
from fi_moe.routing import Routing, route


def routing(make: Inputs, tokens: int, top_k: int, experts: int) -> Routing:
    """Made with no operator, so that an example calls only its own."""
    ids = (make.permutation(tokens * top_k) % experts).view(tokens, top_k)
    return Routing(ids, make.normal(tokens, top_k, dtype=torch.float32).softmax(1))


def whole_numbers(make: Inputs, format: str, scale: float, *shape: int) -> Quantized:
    """FP8 blocks whose product is exact in any order, so that every backend quantises it to the same codes."""
    scales = torch.full(scale_shape(shape, format), scale, device=make.device)
    return Quantized(format, make.normal(*shape).round().to(torch.float8_e4m3fn), scales)


def _softmax_router(make: Inputs) -> Bound:
    return partial(route, make.normal(7, 128), 8)


def _grouped_router(make: Inputs) -> Bound:
    logits, bias = make.normal(7, 256, dtype=torch.float32), make.normal(256) / 8
    return partial(route, logits, 8, "deepseek_v3", bias=bias, groups=8, kept_groups=4, scale=2.5)


def _plain(make: Inputs) -> Bound:
    experts = prepare_experts(make.normal(4, 256, 256) / 16, make.normal(4, 256, 128) / 8, first_expert=1)
    return partial(moe, make.normal(7, 256), routing(make, 7, 2, 6), experts)


def _unsummed(make: Inputs) -> Bound:
    hidden, _, experts = _plain(make).args
    ids, weights = routing(make, 7, 2, 4)
    return partial(expert_rows, hidden, Routing(ids + 1, weights), experts)  # all local, so that every row is written


def _fp8(make: Inputs) -> Bound:
    w1, w2 = (whole_numbers(make, "fp8_128x128", 1 / 16, 4, 256, depth) for depth in (256, 128))
    return partial(moe, whole_numbers(make, "fp8_1x128", 1.0, 7, 256), routing(make, 7, 2, 4), prepare_experts(w1, w2))


def _mxfp4(make: Inputs) -> Bound:
    w1, w2 = (Quantized("mxfp4", *quantize_blocks(make.normal(4, 192, depth) / 8, "mxfp4")) for depth in (192, 96))
    experts = prepare_experts(w1, w2, b1=make.normal(4, 192), b2=make.normal(4, 192), alpha=1.702, beta=1, limit=7)
    return partial(moe, make.normal(7, 192), routing(make, 7, 2, 4), experts)


EXAMPLES: dict[str, Example] = {
    "softmax router": _softmax_router,
    "grouped router": _grouped_router,
    "bf16 experts": _plain,
    "experts without their sum": _unsummed,
    "FP8 experts": _fp8,
    "MXFP4 experts with biases": _mxfp4,
}
