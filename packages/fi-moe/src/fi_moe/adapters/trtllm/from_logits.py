"""The trtllm family, from logits."""

from torch import Tensor

from fi_core import public
from fi_moe.adapters.arguments import refuse
from fi_moe.adapters.trtllm.layer import NEEDED, Dims, bf16_layer, fp4_layer, fp8_block_layer, fp8_per_tensor_layer


@public
def trtllm_bf16_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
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
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor | list[Tensor]:
    """Route and run bf16 experts, whose rows are interleaved, shuffled and by default cut into blocks."""
    dims = Dims(num_experts, intermediate_size, local_expert_offset, local_num_experts, activation_type)
    swiglu = gemm1_alpha, gemm1_beta, gemm1_clamp_limit
    layer = bf16_layer(dims, hidden_states, gemm1_weights, gemm2_weights, use_shuffled_weight, weight_layout, swiglu)
    routing = top_k, routing_method_type, routing_bias, n_group, topk_group, routed_scaling_factor, norm_topk_prob
    results = layer.from_logits(routing_logits, routing, do_finalize, output, routing_replay_out)
    return results[0] if do_finalize else results


@public
def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor,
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
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    num_fused_shared_experts: int | None = None,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor | list[Tensor]:
    """Route and run experts in DeepSeek's FP8, whose hidden scales are `[H / 128, T]`, or in MXFP8."""
    refuse(num_fused_shared_experts=num_fused_shared_experts)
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
    routing = top_k, routing_method_type, routing_bias, n_group, topk_group, routed_scaling_factor, norm_topk_prob
    results = layer.from_logits(routing_logits, routing, do_finalize, output, routing_replay_out)
    return results[0] if do_finalize else results


@public
def trtllm_fp8_per_tensor_scale_moe(
    routing_logits: Tensor,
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
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor | list[Tensor]:
    """Route and run FP8 experts. The three scales multiply the activation, its gate and the result."""
    dims = Dims(num_experts, intermediate_size, local_expert_offset, local_num_experts, activation_type)
    factors = output1_scales_scalar, output1_scales_gate_scalar, output2_scales_scalar
    layer = fp8_per_tensor_layer(
        dims, hidden_states, gemm1_weights, gemm2_weights, factors, use_routing_scales_on_input, top_k
    )
    routing = top_k, routing_method_type, routing_bias, n_group, topk_group, routed_scaling_factor, norm_topk_prob
    results = layer.from_logits(routing_logits, routing, do_finalize, output, routing_replay_out)
    return results[0] if do_finalize else results


@public
def trtllm_fp4_block_scale_moe(
    routing_logits: Tensor,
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
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    num_fused_shared_experts: int | None = None,
) -> list[Tensor]:
    """Route and run MXFP4 or NVFP4 experts. bf16 hidden states need no `hidden_states_scale`."""
    refuse(per_token_scale=per_token_scale, num_fused_shared_experts=num_fused_shared_experts)
    dims = Dims(num_experts, intermediate_size, local_expert_offset, local_num_experts, activation_type)
    swiglu = gemm1_alpha, gemm1_beta, gemm1_clamp_limit
    w1, w2 = (gemm1_weights, gemm1_weights_scale), (gemm2_weights, gemm2_weights_scale)
    factors = output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar
    layer = fp4_layer(dims, hidden_states, hidden_states_scale, w1, w2, (gemm1_bias, gemm2_bias), swiglu, factors)
    routing = top_k, routing_method_type, routing_bias, n_group, topk_group, routed_scaling_factor, norm_topk_prob
    return layer.from_logits(routing_logits, routing, do_finalize, output, routing_replay_out)
