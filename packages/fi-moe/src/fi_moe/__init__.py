"""Routing, and fused mixture-of-experts layers."""

from fi_moe._version import __version__
from fi_moe.adapters.cutlass import (
    cute_dsl_fused_moe_bf16,
    cutlass_fused_moe,
    interleave_moe_scales_for_sm90_mixed_gemm,
    interleave_moe_weights_for_sm90_mixed_gemm,
)
from fi_moe.adapters.deepseek import fused_topk_deepseek
from fi_moe.adapters.enums import ActivationType, Fp8QuantizationType, WeightLayout
from fi_moe.adapters.trtllm.from_ids import (
    trtllm_bf16_routed_moe,
    trtllm_fp4_block_scale_routed_moe,
    trtllm_fp8_block_scale_routed_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
)
from fi_moe.adapters.trtllm.from_logits import (
    trtllm_bf16_moe,
    trtllm_fp4_block_scale_moe,
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_per_tensor_scale_moe,
)
from fi_moe.experts import ExpertRows, expert_rows, moe
from fi_moe.experts.weights import Experts, prepare_experts
from fi_moe.routing import Routing, route
from fi_moe.routing.methods import RoutingMethodType

__all__ = [
    "ActivationType",
    "ExpertRows",
    "Experts",
    "Fp8QuantizationType",
    "Routing",
    "RoutingMethodType",
    "WeightLayout",
    "__version__",
    "cute_dsl_fused_moe_bf16",
    "cutlass_fused_moe",
    "expert_rows",
    "fused_topk_deepseek",
    "interleave_moe_scales_for_sm90_mixed_gemm",
    "interleave_moe_weights_for_sm90_mixed_gemm",
    "moe",
    "prepare_experts",
    "route",
    "trtllm_bf16_moe",
    "trtllm_bf16_routed_moe",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_fp8_per_tensor_scale_routed_moe",
]
