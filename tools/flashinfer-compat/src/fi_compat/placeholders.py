"""Names without which an engine fails to import, but whose features are not offered. Each raises when it is called."""

from typing import Any, NoReturn


def nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(*args: Any, **options: Any) -> NoReturn:
    raise NotImplementedError("An NVFP4 KV cache is not offered: use a 16-bit or an FP8 cache")


def trtllm_mxint4_block_scale_moe(*args: Any, **options: Any) -> NoReturn:
    raise NotImplementedError("Experts with MXINT4 weights are not offered")


class FP4Tensor:
    def __init__(self, *args: Any, **options: Any) -> None:
        raise NotImplementedError("Attention with an NVFP4 output is not offered: use a 16-bit or an FP8 output")


class CommBackend:
    def __new__(cls, *args: Any, **options: Any) -> "CommBackend":
        raise NotImplementedError("FlashInfer's collectives are not offered: use the engine's own")
