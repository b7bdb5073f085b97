"""The trtllm family, on tokens that are already routed.

`topk_ids` holds `expert << 16 | the bf16 bits of its weight`, or is a pair (ids, weights). The weights are final, so
the settings of routing change nothing.
"""

from torch import Tensor

from fi_core import public
from fi_moe.adapters.arguments import refuse
from fi_moe.adapters.trtllm.layer import (
    NEEDED,
    Dims,
    TopkIds,
    bf16_layer,
    fp4_layer,
    fp8_block_layer,
    fp8_per_tensor_layer,
)


@public
def trtllm_bf16_routed_moe(
    topk_ids: TopkIds,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    gemm2_weights: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None = None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = True,
    weight_layout: int = 2,
    do_finalize: bool = True,
    enable_pdl: bool | None = True,
    gemm1_lora_delta: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor | list[Tensor]:
    """`trtllm_bf16_moe` for given experts and weights."""
    refuse(gemm1_lora_delta=gemm1_lora_delta)
    dims = Dims(num_experts, intermediate_size, local_expert_offset, local_num_experts, activation_type)
    swiglu = gemm1_alpha, gemm1_beta, gemm1_clamp_limit
    layer = bf16_layer(dims, hidden_states, gemm1_weights, gemm2_weights, use_shuffled_weight, weight_layout, swiglu)
    results = layer.from_ids(topk_ids, top_k, do_finalize, output, routing_replay_out)
    return results[0] if do_finalize else results


@public
def trtllm_fp8_block_scale_routed_moe(
    topk_ids: TopkIds,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    activation_type: int = 3,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
) -> Tensor | list[Tensor]:
    """`trtllm_fp8_block_scale_moe` for given experts and weights."""
    refuse(gemm1_lora_delta=gemm1_lora_delta)
    dims = Dims(num_experts, intermediate_size, local_expert_offset, local_num_experts, activation_type)
    swiglu = gemm1_alpha, gemm1_beta, gemm1_clamp_limit
    w1, w2 = (gemm1_weights, gemm1_weights_scale), (gemm2_weights, gemm2_weights_scale)
    layer = fp8_block_layer(
        dims,
        hidden_states,
        hidden_states_scale,
        w1,
        w2,
        use_shuffled_weight,
        weight_layout,
        fp8_quantization_type,
        swiglu,
    )
    results = layer.from_ids(topk_ids, top_k, do_finalize, output)
    return results[0] if do_finalize else results


@public
def trtllm_fp8_per_tensor_scale_routed_moe(
    topk_ids: TopkIds,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor | None,
    output1_scales_gate_scalar: Tensor | None,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor | list[Tensor]:
    """`trtllm_fp8_per_tensor_scale_moe` for given experts and weights."""
    dims = Dims(num_experts, intermediate_size, local_expert_offset, local_num_experts, activation_type)
    factors = output1_scales_scalar, output1_scales_gate_scalar, output2_scales_scalar
    layer = fp8_per_tensor_layer(
        dims, hidden_states, gemm1_weights, gemm2_weights, factors, use_routing_scales_on_input, top_k
    )
    results = layer.from_ids(topk_ids, top_k, do_finalize, output, routing_replay_out)
    return results[0] if do_finalize else results


@public
def trtllm_fp4_block_scale_routed_moe(
    topk_ids: TopkIds,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None = None,
    gemm1_weights: Tensor = NEEDED,
    gemm1_weights_scale: Tensor = NEEDED,
    gemm1_bias: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    gemm2_weights: Tensor = NEEDED,
    gemm2_weights_scale: Tensor = NEEDED,
    gemm2_bias: Tensor | None = None,
    output1_scale_scalar: Tensor | None = None,
    output1_scale_gate_scalar: Tensor | None = None,
    output2_scale_scalar: Tensor | None = None,
    num_experts: int = NEEDED,
    top_k: int = NEEDED,
    n_group: int | None = None,
    topk_group: int | None = None,
    intermediate_size: int = NEEDED,
    local_expert_offset: int = NEEDED,
    local_num_experts: int = NEEDED,
    routed_scaling_factor: float | None = None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = 3,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    gemm1_lora_delta: Tensor | None = None,
) -> list[Tensor]:
    """`trtllm_fp4_block_scale_moe` for given experts and weights."""
    refuse(gemm1_lora_delta=gemm1_lora_delta, per_token_scale=per_token_scale)
    dims = Dims(num_experts, intermediate_size, local_expert_offset, local_num_experts, activation_type)
    swiglu = gemm1_alpha, gemm1_beta, gemm1_clamp_limit
    w1, w2 = (gemm1_weights, gemm1_weights_scale), (gemm2_weights, gemm2_weights_scale)
    factors = output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar
    layer = fp4_layer(dims, hidden_states, hidden_states_scale, w1, w2, (gemm1_bias, gemm2_bias), swiglu, factors)
    return layer.from_ids(topk_ids, top_k, do_finalize, output)
