"""Attention over paged and ragged KV caches, RoPE and cache writes."""

from fi_attention._version import __version__
from fi_attention.adapters.wrappers import (
    BatchDecodeWithPagedKVCacheWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
)
from fi_attention.gqa import attention
from fi_attention.gqa.batch import Batch
from fi_attention.gqa.mask import Mask
from fi_attention.kv_cache import append_paged_kv_cache, get_batch_indices_positions, get_seq_lens
from fi_attention.rope import apply_rope_with_cos_sin_cache, apply_rope_with_cos_sin_cache_inplace

__all__ = [
    "Batch",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "Mask",
    "__version__",
    "append_paged_kv_cache",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "attention",
    "get_batch_indices_positions",
    "get_seq_lens",
]
