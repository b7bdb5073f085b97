"""Norms, activations, sampling and top-k."""

from fi_core.ops.activation import gated_activation_fp8_blocks, gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from fi_core.ops.filters import softmax, top_k_mask_logits, top_k_renorm_probs, top_p_renorm_probs
from fi_core.ops.norm import (
    add_rmsnorm_fp4quant,
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    fused_rmsnorm_silu,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
    rmsnorm_fp4quant,
    rmsnorm_fp8_blocks,
    rmsnorm_quant,
)
from fi_core.ops.sampling import (
    min_p_sampling_from_probs,
    sample,
    sampling_from_logits,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from fi_core.ops.selection import TopKTieBreak, top_k, top_k_page_table_transform, top_k_ragged_transform
from fi_core.ops.speculative import chain_speculative_sampling

__all__ = [
    "TopKTieBreak",
    "add_rmsnorm_fp4quant",
    "chain_speculative_sampling",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_rmsnorm_silu",
    "gated_activation_fp8_blocks",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "min_p_sampling_from_probs",
    "rmsnorm",
    "rmsnorm_fp4quant",
    "rmsnorm_fp8_blocks",
    "rmsnorm_quant",
    "sample",
    "sampling_from_logits",
    "sampling_from_probs",
    "silu_and_mul",
    "softmax",
    "top_k",
    "top_k_mask_logits",
    "top_k_page_table_transform",
    "top_k_ragged_transform",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
