"""Attention over paged and ragged KV caches, RoPE and cache writes."""

from fi_attention._version import __version__
from fi_attention.adapters.block_sparse import BlockSparseAttentionWrapper
from fi_attention.adapters.cascade import MultiLevelCascadeAttentionWrapper
from fi_attention.adapters.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    fast_decode_plan,
)
from fi_attention.adapters.delta_prefill import chunk_gated_delta_rule
from fi_attention.adapters.delta_step import (
    gated_delta_rule_decode,
    gated_delta_rule_decode_pretranspose,
    gated_delta_rule_mtp,
)
from fi_attention.adapters.functions.decode import (
    cudnn_batch_decode_with_kv_cache,
    trtllm_batch_decode_with_kv_cache,
    xqa,
    xqa_batch_decode_with_kv_cache,
)
from fi_attention.adapters.functions.prefill import (
    cudnn_batch_prefill_with_kv_cache,
    fmha_v2_prefill_deepseek,
    trtllm_batch_context_with_kv_cache,
    trtllm_fmha_v2_prefill,
    trtllm_ragged_attention_deepseek,
)
from fi_attention.adapters.functions.single import single_decode_with_kv_cache, single_prefill_with_kv_cache
from fi_attention.adapters.mixed import BatchAttention, PODWithPagedKVCacheWrapper
from fi_attention.adapters.mla import (
    BatchMLADecodeCuteDSLWrapper,
    BatchMLAPagedAttentionWrapper,
    trtllm_batch_decode_with_kv_cache_mla,
    xqa_batch_decode_with_kv_cache_mla,
    xqa_mla,
)
from fi_attention.adapters.prefill import (
    BatchAttentionWithAttentionSinkWrapper,
    BatchPrefillCuteDSLWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
)
from fi_attention.adapters.ranges import BatchPrefillWithCausalBidirectionalRangesWrapper
from fi_attention.adapters.rope import (
    apply_llama31_rope,
    apply_llama31_rope_inplace,
    apply_llama31_rope_pos_ids,
    apply_llama31_rope_pos_ids_inplace,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    mla_rope_quantize_fp8,
    rope_quantize_fp8,
    rope_quantize_fp8_append_paged_kv_cache,
)
from fi_attention.bits import pack_segments, packbits, segment_packbits
from fi_attention.concat import concat_mla_k
from fi_attention.delta_prefill import gated_delta_prefill
from fi_attention.delta_step import gated_delta_step
from fi_attention.gqa import attention
from fi_attention.gqa.batch import Batch
from fi_attention.gqa.mask import Mask
from fi_attention.indexer import append_index_keys, select_slots
from fi_attention.kv_cache import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_cache_slots,
    get_seq_lens,
)
from fi_attention.mamba import selective_state_update
from fi_attention.merge import merge_state, merge_state_in_place, merge_states
from fi_attention.mla import latent_attention
from fi_attention.mla.dimensions import (
    MLAHeadDimensions,
    MLALayerDimensions,
    deepseek_mla_dimensions,
    nope_mla_dimensions,
    smaller_mla_dimensions,
    supported_mla_head_dimensions,
    supported_mla_layer_dimensions,
)
from fi_attention.rope import apply_rope_with_cos_sin_cache, apply_rope_with_cos_sin_cache_inplace, rope_and_cache

__all__ = [
    "Batch",
    "BatchAttention",
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillCuteDSLWrapper",
    "BatchPrefillWithCausalBidirectionalRangesWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "BlockSparseAttentionWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "Mask",
    "MultiLevelCascadeAttentionWrapper",
    "PODWithPagedKVCacheWrapper",
    "__version__",
    "append_paged_kv_cache",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "attention",
    "cudnn_batch_decode_with_kv_cache",
    "cudnn_batch_prefill_with_kv_cache",
    "fast_decode_plan",
    "fmha_v2_prefill_deepseek",
    "get_batch_indices_positions",
    "get_seq_lens",
    "latent_attention",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "pack_segments",
    "packbits",
    "segment_packbits",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "trtllm_batch_context_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
    "trtllm_fmha_v2_prefill",
    "trtllm_ragged_attention_deepseek",
    "xqa",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "rope_quantize_fp8",
    "mla_rope_quantize_fp8",
    "rope_quantize_fp8_append_paged_kv_cache",
    "rope_and_cache",
    "get_cache_slots",
    "xqa_batch_decode_with_kv_cache",
    "MLAHeadDimensions",
    "MLALayerDimensions",
    "deepseek_mla_dimensions",
    "nope_mla_dimensions",
    "smaller_mla_dimensions",
    "supported_mla_head_dimensions",
    "supported_mla_layer_dimensions",
    "BatchMLADecodeCuteDSLWrapper",
    "BatchMLAPagedAttentionWrapper",
    "append_paged_mla_kv_cache",
    "concat_mla_k",
    "trtllm_batch_decode_with_kv_cache_mla",
    "xqa_batch_decode_with_kv_cache_mla",
    "xqa_mla",
    "append_index_keys",
    "select_slots",
    "selective_state_update",
    "gated_delta_prefill",
    "chunk_gated_delta_rule",
    "gated_delta_step",
    "gated_delta_rule_decode",
    "gated_delta_rule_decode_pretranspose",
    "gated_delta_rule_mtp",
]
