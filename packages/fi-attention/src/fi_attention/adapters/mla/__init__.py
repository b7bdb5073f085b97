"""FlashInfer's MLA calls, translated into calls of `latent_attention`."""

from fi_attention.adapters.mla.block_tables import (
    BatchMLADecodeCuteDSLWrapper,
    trtllm_batch_decode_with_kv_cache_mla,
    xqa_batch_decode_with_kv_cache_mla,
    xqa_mla,
)
from fi_attention.adapters.mla.paged import BatchMLAPagedAttentionWrapper

__all__ = [
    "BatchMLADecodeCuteDSLWrapper",
    "BatchMLAPagedAttentionWrapper",
    "trtllm_batch_decode_with_kv_cache_mla",
    "xqa_batch_decode_with_kv_cache_mla",
    "xqa_mla",
]
