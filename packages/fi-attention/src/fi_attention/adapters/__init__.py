"""FlashInfer's long signatures, translated into calls of `attention`.

The names below are for other packages that add such adapters; docs/attention-wrappers.md describes them.
"""

from fi_attention.adapters.base import Result, Wrapper, ragged_cache
from fi_attention.adapters.functions.arguments import check_restated
from fi_attention.adapters.options import DType, Operands, Scoring, as_cap, checked_scoring, planned_operands, product
from fi_attention.adapters.tables import Tables, check_buffer, fill_buffer, load_batch, on_device
from fi_attention.gqa.kernels.work import MAX_POSITION
from fi_attention.kv_cache.layout import PagedCache, split_cache

__all__ = [
    "MAX_POSITION",
    "DType",
    "Operands",
    "PagedCache",
    "Result",
    "Scoring",
    "Tables",
    "Wrapper",
    "as_cap",
    "check_buffer",
    "check_restated",
    "checked_scoring",
    "fill_buffer",
    "load_batch",
    "on_device",
    "planned_operands",
    "product",
    "ragged_cache",
    "split_cache",
]
