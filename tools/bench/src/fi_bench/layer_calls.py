"""The ways to compute a `Model`'s layer from hidden states and logits. Each routes inside the timed call."""

import functools
from typing import Any

import torch
from torch import Tensor

import fi_gemm
import fi_moe
from fi_bench.layers import ALPHA, BETA, LIMIT, SCALE, Model, Weights, weights_of
from fi_bench.row import Call, Setup, Staged
from fi_core.formats import quantize_blocks, tile_scales
from fi_core.ops import silu_and_mul


@functools.lru_cache(maxsize=1)
def _prepared(model: Model, plain: Weights) -> fi_moe.Experts:
    *weights, b1, b2 = plain
    w1, w2 = (fi_gemm.Quantized(format, data, scales) if format else data for format, data, scales in weights)
    shaping: dict[str, Any] = dict(alpha=ALPHA, beta=BETA, limit=LIMIT) if model.is_biased else {}
    return fi_moe.prepare_experts(w1, w2, b1=b1, b2=b2, total_experts=model.experts, **shaping)


def router(model: Model, device: torch.device) -> Call:
    route = functools.partial(fi_moe.route, top_k=model.top_k)
    if not model.groups:
        return route
    bias, kept = torch.zeros(model.experts, device=device), model.groups // 2
    return functools.partial(route, method="deepseek_v3", bias=bias, groups=model.groups, kept_groups=kept, scale=SCALE)


def our_api(model: Model) -> Setup:
    def setup(device: torch.device) -> Call:
        experts, route = _prepared(model, weights_of(model, device)), router(model, device)
        return lambda x, logits: fi_moe.moe(x, route(logits), experts)

    return setup


@functools.lru_cache(maxsize=1)
def _rearranged(model: Model, plain: Weights) -> dict[str, Tensor]:
    """The weights as engines pass them to the trtllm family."""
    w1, w2, b1, b2 = plain
    first = fi_gemm._maybe_get_cached_w3_w1_permute_indices({}, w1.data[0], 128)
    second = fi_gemm.get_w2_permute_indices_with_cache({}, w2.data[0], 128)
    arguments = {}
    for name, (format, data, scales), bias, rows in ("gemm1", w1, b1, first), ("gemm2", w2, b2, second):
        if format is None:
            data = torch.unflatten(data[:, rows], 2, (-1, 64)).transpose(1, 2).contiguous()
        elif format == "mxfp4":
            data, scales = data[:, rows], tile_scales(scales[:, rows], "128x4")
        arguments[f"{name}_weights"] = data
        arguments |= {f"{name}_weights_scale": scales} if format else {}
        arguments |= {} if bias is None else {f"{name}_bias": bias[:, rows]}
    if model.is_biased:
        for name, number in ("gemm1_alpha", ALPHA), ("gemm1_beta", BETA), ("gemm1_clamp_limit", LIMIT):
            arguments[name] = torch.full((model.held,), number, device=w1.data.device)
    return arguments


def trtllm(model: Model) -> Setup:
    """FP8 hidden states are the caller's to make, so that is not timed."""

    def setup(device: torch.device) -> Call:
        bias = torch.zeros(model.experts, device=device) if model.groups else None
        arguments: dict[str, Any] = dict(
            num_experts=model.experts, top_k=model.top_k, n_group=model.groups, topk_group=(model.groups or 0) // 2,
            intermediate_size=model.inner, local_expert_offset=0, local_num_experts=model.held,
            routed_scaling_factor=SCALE if model.groups else None, routing_method_type=2 if model.groups else 1,
            **_rearranged(model, weights_of(model, device)),
        )  # fmt: skip

        def in_fp8(x: Tensor, logits: Tensor) -> Call:
            data, scales = quantize_blocks(x, "fp8_1x128")
            assert scales is not None
            call = fi_moe.trtllm_fp8_block_scale_moe
            return functools.partial(call, logits, bias, data, scales.T.contiguous(), **arguments)

        if model.format == "fp8_128x128":
            return Staged(in_fp8)
        if model.format == "mxfp4":
            return lambda x, logits: fi_moe.trtllm_fp4_block_scale_moe(logits, bias, x, **arguments)[0]
        return lambda x, logits: fi_moe.trtllm_bf16_moe(logits, bias, x, **arguments)

    return setup


def grouped_mm(model: Model) -> Setup:
    """A sort of the slots, PyTorch's grouped product twice, and a batched product for the weighted sum."""

    def setup(device: torch.device) -> Call:
        up_first, second, *_ = weights_of(model, device)
        w1, w2, top_k = up_first.data.roll(model.inner, 1).mT, second.data.mT, model.top_k

        def call(x: Tensor, logits: Tensor) -> Tensor:
            best, ids = logits.topk(top_k)
            owners, slots = ids.flatten().sort()
            ends = torch.searchsorted(owners, torch.arange(model.experts, device=device), right=True, out_int32=True)
            inner = silu_and_mul(torch._grouped_mm(x[slots // top_k], w1, ends))
            rows = torch._grouped_mm(inner, w2, ends)[slots.argsort()]
            return torch.bmm(best.softmax(-1).to(x.dtype)[:, None], rows.view(len(x), top_k, -1))

        return call

    return setup
