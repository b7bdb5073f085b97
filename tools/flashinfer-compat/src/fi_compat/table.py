"""Every name that the module `flashinfer` offers: its submodule, and the module that it really comes from."""

OPS, ATTENTION, GEMM, MOE = "fi_core.ops", "fi_attention", "fi_gemm", "fi_moe"
WRAPPERS, UTILS, TUNING, JIT = "fi_compat.wrappers", "fi_compat.utils", "fi_compat.autotuner", "fi_compat.jit"
PLACEHOLDERS, DECLINED = "fi_compat.placeholders", "fi_compat.declined"

_FP4 = {
    GEMM: """SfLayout block_scale_interleave fp4_quantize mxfp4_dequantize mxfp4_quantize nvfp4_block_scale_interleave
    nvfp4_kv_dequantize nvfp4_kv_quantize nvfp4_quantize shuffle_matrix_a shuffle_matrix_sf_a"""
}
_FP8 = {GEMM: "mxfp8_quantize"}
_MLA_DECODE = "trtllm_batch_decode_with_kv_cache_mla xqa_batch_decode_with_kv_cache_mla"
_ENUMS = "ActivationType Fp8QuantizationType RoutingMethodType WeightLayout"
_FUSED_MOE = {
    MOE: f"""{_ENUMS} cute_dsl_fused_moe_bf16 cutlass_fused_moe fused_topk_deepseek
    interleave_moe_scales_for_sm90_mixed_gemm interleave_moe_weights_for_sm90_mixed_gemm trtllm_bf16_moe
    trtllm_bf16_routed_moe trtllm_fp4_block_scale_moe trtllm_fp4_block_scale_routed_moe trtllm_fp8_block_scale_moe
    trtllm_fp8_block_scale_routed_moe trtllm_fp8_per_tensor_scale_moe trtllm_fp8_per_tensor_scale_routed_moe""",
    GEMM: """_maybe_get_cached_w3_w1_permute_indices convert_to_block_layout get_w2_permute_indices_with_cache
    reorder_rows_for_gated_act_gemm""",
    PLACEHOLDERS: "trtllm_mxint4_block_scale_moe",
}

# These submodules' public names are also at the top level.
OPERATORS: dict[str, dict[str, str]] = {
    "activation": {
        OPS: "gelu_and_mul gelu_tanh_and_mul silu_and_mul",
        GEMM: "silu_and_mul_scaled_nvfp4_experts_quantize",
    },
    "attention": {
        ATTENTION: "BatchAttention BatchPrefillWithCausalBidirectionalRangesWrapper",
        WRAPPERS: "BatchAttentionWithAttentionSinkWrapper",
    },
    "cascade": {ATTENTION: "MultiLevelCascadeAttentionWrapper merge_state merge_state_in_place merge_states"},
    "concat_ops": {ATTENTION: "concat_mla_k"},
    "cute_dsl": {OPS: "add_rmsnorm_fp4quant rmsnorm_fp4quant"},
    "cute_dsl.attention": {ATTENTION: "BatchMLADecodeCuteDSLWrapper BatchPrefillCuteDSLWrapper"},
    "decode": {
        WRAPPERS: "BatchDecodeWithPagedKVCacheWrapper CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
        ATTENTION: f"""cudnn_batch_decode_with_kv_cache fast_decode_plan single_decode_with_kv_cache
        trtllm_batch_decode_with_kv_cache xqa_batch_decode_with_kv_cache {_MLA_DECODE}""",
        UTILS: "get_device_sm_count",
    },
    "dllm": {
        "fi_dllm": """BatchBlockExtendPagedOffsetWrapper BatchBlockExtendRaggedOffsetWrapper batch_block_extend_cascade
        block_extend_attention_with_offset block_extend_cascade sglang_style_cascade_attention"""
    },
    "fi_trace": {"fi_trace": "fi_trace"},
    "fused_moe": _FUSED_MOE,
    "gdn_decode": {ATTENTION: "gated_delta_rule_decode gated_delta_rule_decode_pretranspose gated_delta_rule_mtp"},
    "gdn_prefill": {ATTENTION: "chunk_gated_delta_rule"},
    "gemm": {
        GEMM: """SegmentGEMMWrapper batch_deepgemm_fp8_nt_groupwise bmm_bf16 bmm_fp8 bmm_mxfp8 fp8_blockscale_gemm_sm90
        gemm_fp8_nt_groupwise group_gemm_fp8_nt_groupwise group_gemm_mxfp4_nt_groupwise
        group_gemm_mxfp8_mxfp4_nt_groupwise group_gemm_nvfp4_nt_groupwise grouped_gemm_nt_masked mm_M1_16_K7168_N256
        mm_bf16 mm_fp4 mm_fp8 mm_mxfp8 tinygemm_bf16"""
    },
    "mamba": {ATTENTION: "selective_state_update"},
    "mla": {
        "fi_compat.mla": "BatchMLAPagedAttentionWrapper MLAPlanMetadata",
        ATTENTION: f"""MLAHeadDimensions MLALayerDimensions deepseek_mla_dimensions nope_mla_dimensions
        smaller_mla_dimensions supported_mla_head_dimensions supported_mla_layer_dimensions {_MLA_DECODE}""",
    },
    "norm": {
        OPS: """add_rmsnorm_fp4quant fused_add_rmsnorm fused_add_rmsnorm_quant fused_rmsnorm_silu
        gemma_fused_add_rmsnorm gemma_rmsnorm layernorm rmsnorm rmsnorm_fp4quant rmsnorm_quant"""
    },
    "page": {
        ATTENTION: "append_paged_kv_cache append_paged_mla_kv_cache get_batch_indices_positions get_seq_lens",
        PLACEHOLDERS: "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
    },
    "pod": {ATTENTION: "PODWithPagedKVCacheWrapper"},
    "prefill": {
        WRAPPERS: "BatchPrefillWithPagedKVCacheWrapper BatchPrefillWithRaggedKVCacheWrapper",
        ATTENTION: """cudnn_batch_prefill_with_kv_cache fmha_v2_prefill_deepseek single_prefill_with_kv_cache
        trtllm_batch_context_with_kv_cache trtllm_fmha_v2_prefill trtllm_ragged_attention_deepseek""",
    },
    "quantization": {ATTENTION: "packbits segment_packbits", GEMM: f"{_FP4[GEMM]} {_FP8[GEMM]}"},
    "rope": {
        ATTENTION: """apply_llama31_rope apply_llama31_rope_inplace apply_llama31_rope_pos_ids
        apply_llama31_rope_pos_ids_inplace apply_rope apply_rope_inplace apply_rope_pos_ids apply_rope_pos_ids_inplace
        apply_rope_with_cos_sin_cache apply_rope_with_cos_sin_cache_inplace mla_rope_quantize_fp8 rope_quantize_fp8
        rope_quantize_fp8_append_paged_kv_cache"""
    },
    "sampling": {
        OPS: """chain_speculative_sampling min_p_sampling_from_probs sampling_from_logits sampling_from_probs
        top_k_mask_logits top_k_renorm_probs top_k_sampling_from_probs top_k_top_p_sampling_from_logits
        top_k_top_p_sampling_from_probs top_p_renorm_probs top_p_sampling_from_probs""",
        "fi_compat.sampling": "softmax",
    },
    "sparse": {ATTENTION: "BlockSparseAttentionWrapper"},
    "topk": {
        OPS: "TopKTieBreak top_k top_k_page_table_transform top_k_ragged_transform",
        DECLINED: "can_implement_filtered_topk",
    },
    "trtllm_low_latency_gemm": {GEMM: "prepare_low_latency_gemm_weights"},
    "xqa": {ATTENTION: "xqa xqa_mla"},
    "autotuner": {TUNING: "AutoTuner autotune get_autotune_process_group set_autotune_process_group"},
    "autotune_cache": {TUNING: "autotune_v2 autotune_v2_reload"},
}

OTHERS: dict[str, dict[str, str]] = {
    "api_logging": {"fi_core": "flashinfer_api"},
    "batch_invariant": {DECLINED: "is_supported_device"},
    "batch_invariant.quantization.mx_api": {DECLINED: "MXFP8_QUANT_ARCHS"},
    # Engines import these with no fallback. They find no collective, and keep their own.
    "comm": {DECLINED: "init_tp_moe_finalize_rmsnorm"},
    "comm.mnnvl": {
        PLACEHOLDERS: "CommBackend",
        DECLINED: "TorchDistBackend all_ranks_agree is_mnnvl_fabric_supported is_multicast_supported",
    },
    "compilation_context": {JIT: "CompilationContext"},
    "cute_dsl.blockscaled_gemm": {GEMM: "grouped_gemm_nt_masked"},
    "fp4_quantization": _FP4,
    "fp8_quantization": _FP8,
    "fused_moe.core": _FUSED_MOE,
    "fused_moe.utils": {TUNING: "get_hybrid_num_tokens_buckets map_to_hybrid_bucket_uncapped"},
    "gdn_kernels.gdn_decode_bf16_state": {"fi_compat.delta_rule": "gated_delta_rule_mtp"},
    "gemm.batch_invariant.api": {DECLINED: "MM_BF16_ARCHS MM_MXFP8_ARCHS"},
    "jit.core": {JIT: "check_cuda_arch logger"},
    "jit.env": {JIT: "FLASHINFER_WORKSPACE_DIR"},
    "quantization.fp4_quantization": _FP4,
    "quantization.fp8_quantization": _FP8,
    "tllm_enums": {MOE: _ENUMS, GEMM: "SfLayout"},
    "trace": {"fi_trace": "Const Scalar Solution Tensor TraceTemplate Var"},
    "trace.template": {"fi_trace": "Const Scalar Tensor TraceTemplate Var"},
    "utils": {
        UTILS: """device_support_pdl get_compute_capability get_device_sm_count
        get_trtllm_gen_multi_ctas_kv_counter_bytes is_fa3_prefill_head_dim_supported next_positive_power_of_2""",
        "fi_compat.support": "BackendSupportedError backend_requirement supported_compute_capability",
        PLACEHOLDERS: "FP4Tensor",
    },
}


def _exports() -> dict[str, dict[str, str]]:
    exports: dict[str, dict[str, str]] = {"flashinfer": {}}
    for module, row in (OPERATORS | OTHERS).items():
        path = "flashinfer"
        for part in module.split("."):
            names = exports.setdefault(path := f"{path}.{part}", {})
        names.update((name, source) for source, words in row.items() for name in words.split())
        if module in OPERATORS:
            exports["flashinfer"].update((name, names[name]) for name in names if not name.startswith("_"))
    return exports


EXPORTS = _exports()  # by module, then by name: the source
