"""Example calls of FlashInfer's layers. Random weights are valid in any order of rows, so none is shuffled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fi_core.examples import Bound, Example, Inputs
from fi_core.formats import quantize_blocks, tile_scales
from fi_moe.adapters import cutlass
from fi_moe.adapters.deepseek import fused_topk_deepseek
from fi_moe.adapters.trtllm import from_ids, from_logits
from fi_moe.experts.examples import routing, whole_numbers

_TOKENS, _EXPERTS, _TOP_K, _HIDDEN, _INNER = 7, 4, 2, 256, 128
_W1, _W2 = (_EXPERTS, 2 * _INNER, _HIDDEN), (_EXPERTS, _HIDDEN, _INNER)
_Arguments = dict[str, Any]


def _deepseek_router(make: Inputs) -> Bound:
    logits, bias = make.normal(_TOKENS, 256, dtype=torch.float32), make.normal(256) / 8
    values, ids = logits.new_zeros(_TOKENS, 8), logits.new_zeros(_TOKENS, 8, dtype=torch.int32)
    return partial(fused_topk_deepseek, logits, bias, 8, 4, 8, 2.5, values, ids)


def _hopper(make: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    tokens = make.normal(_TOKENS, _HIDDEN), *routing(make, _TOKENS, _TOP_K, _EXPERTS)
    return *tokens, make.normal(*_W1) / 16, make.normal(*_W2) / 8


def _interleave_scales(make: Inputs) -> Bound:
    _, scales = quantize_blocks(make.normal(*_W1), "mxfp4")
    assert scales is not None
    return partial(cutlass.interleave_moe_scales_for_sm90_mixed_gemm, scales)


def _bf16(make: Inputs) -> _Arguments:
    w1, w2 = (make.normal(count, depth // 64, rows, 64) / 16 for count, rows, depth in (_W1, _W2))
    return dict(hidden_states=make.normal(_TOKENS, _HIDDEN), gemm1_weights=w1, gemm2_weights=w2)


def _fp8_block(make: Inputs) -> _Arguments:
    x = whole_numbers(make, "fp8_1x128", 1.0, _TOKENS, _HIDDEN)
    w1, w2 = (whole_numbers(make, "fp8_128x128", 1 / 16, *shape) for shape in (_W1, _W2))
    return dict(
        hidden_states=x.data, hidden_states_scale=torch.ones(_HIDDEN // 128, _TOKENS, device=make.device),
        gemm1_weights=w1.data, gemm1_weights_scale=w1.scales, gemm2_weights=w2.data, gemm2_weights_scale=w2.scales,
    )  # fmt: skip


def _fp8_per_tensor(make: Inputs) -> _Arguments:
    x, w1, w2 = (whole_numbers(make, "fp8_1x128", 1.0, *shape).data for shape in ((_TOKENS, _HIDDEN), _W1, _W2))
    s1, gate, s2 = (torch.full((_EXPERTS,), scale, device=make.device) for scale in (0.3, 0.07, 0.02))
    return dict(
        hidden_states=x, gemm1_weights=w1, gemm2_weights=w2, use_routing_scales_on_input=False,
        output1_scales_scalar=s1, output1_scales_gate_scalar=gate, output2_scales_scalar=s2,
    )  # fmt: skip


def _mxfp4(make: Inputs) -> _Arguments:
    arguments = dict(hidden_states=make.normal(_TOKENS, _HIDDEN))
    for name, shape in ("gemm1", _W1), ("gemm2", _W2):
        data, scales = quantize_blocks(make.normal(*shape) / 16, "mxfp4")
        assert scales is not None
        arguments |= {f"{name}_weights": data, f"{name}_weights_scale": tile_scales(scales, "128x4")}
        arguments[f"{name}_bias"] = make.normal(*shape[:2], dtype=torch.float32)
    for name, number in ("gemm1_alpha", 1.702), ("gemm1_beta", 1.0), ("gemm1_clamp_limit", 7.0):
        arguments[name] = torch.full((_EXPERTS,), number, device=make.device)
    return arguments


def _trtllm(function: Callable[..., Any], operands: Callable[[Inputs], _Arguments], make: Inputs) -> Bound:
    if "routed" in function.__name__:
        ids, weights = routing(make, _TOKENS, _TOP_K, _EXPERTS)
        first = ids << 16 | weights.bfloat16().view(torch.int16)
    else:
        first = make.normal(_TOKENS, _EXPERTS)
    no_bias = {} if function is from_ids.trtllm_bf16_routed_moe else {"routing_bias": None}
    return partial(
        function, first, **no_bias, **operands(make), num_experts=_EXPERTS, top_k=_TOP_K, n_group=None, topk_group=None,
        intermediate_size=_INNER, local_expert_offset=0, local_num_experts=_EXPERTS, routed_scaling_factor=None,
        routing_method_type=1,
    )  # fmt: skip


_TRTLLM: dict[Callable[..., Any], Callable[[Inputs], _Arguments]] = {
    from_logits.trtllm_bf16_moe: _bf16,
    from_logits.trtllm_fp8_block_scale_moe: _fp8_block,
    from_logits.trtllm_fp8_per_tensor_scale_moe: _fp8_per_tensor,
    from_logits.trtllm_fp4_block_scale_moe: _mxfp4,
    from_ids.trtllm_bf16_routed_moe: _bf16,
    from_ids.trtllm_fp8_block_scale_routed_moe: _fp8_block,
    from_ids.trtllm_fp8_per_tensor_scale_routed_moe: _fp8_per_tensor,
    from_ids.trtllm_fp4_block_scale_routed_moe: _mxfp4,
}

EXAMPLES: dict[str, Example] = {
    "fused_topk_deepseek": _deepseek_router,
    "cutlass_fused_moe": lambda make: partial(cutlass.cutlass_fused_moe, *_hopper(make), torch.bfloat16, None),
    "cute_dsl_fused_moe_bf16": lambda make: partial(cutlass.cute_dsl_fused_moe_bf16, *_hopper(make), _EXPERTS, _TOP_K),
    "interleave_moe_scales_for_sm90_mixed_gemm": _interleave_scales,
    **{function.__name__: partial(_trtllm, function, operands) for function, operands in _TRTLLM.items()},
}
