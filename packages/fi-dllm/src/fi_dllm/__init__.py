"""Block-diffusion attention and the denoise step."""

from fi_dllm._version import __version__
from fi_dllm.adapters.functions import (
    batch_block_extend_cascade,
    block_extend_attention_with_offset,
    block_extend_cascade,
    sglang_style_cascade_attention,
)
from fi_dllm.adapters.wrappers import BatchBlockExtendPagedOffsetWrapper, BatchBlockExtendRaggedOffsetWrapper
from fi_dllm.denoise import Proposal, Rule, accept, denoise_step, propose

__all__ = [
    "BatchBlockExtendPagedOffsetWrapper",
    "BatchBlockExtendRaggedOffsetWrapper",
    "Proposal",
    "Rule",
    "__version__",
    "accept",
    "batch_block_extend_cascade",
    "block_extend_attention_with_offset",
    "block_extend_cascade",
    "denoise_step",
    "propose",
    "sglang_style_cascade_attention",
]
