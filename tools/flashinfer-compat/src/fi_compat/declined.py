"""Questions that engines ask with no fallback. The answer no makes them use kernels and transports of their own."""

from collections.abc import Container
from dataclasses import dataclass

import torch

MM_BF16_ARCHS = MM_MXFP8_ARCHS = MXFP8_QUANT_ARCHS = ()


def is_supported_device(device: torch.device, archs: Container[object] = ()) -> bool:
    return False


def is_mnnvl_fabric_supported(device_idx: int) -> bool:
    return False


is_multicast_supported = is_mnnvl_fabric_supported


def can_implement_filtered_topk() -> bool:
    return False


def init_tp_moe_finalize_rmsnorm(group: object) -> bool:
    return False


@dataclass
class TorchDistBackend:
    """Only for `all_ranks_agree`."""

    group: object = None


def all_ranks_agree(comm: TorchDistBackend, local: bool) -> bool:
    """One rank's no is the answer, and vLLM's ranks all pass on that of `is_multicast_supported`."""
    if local:
        raise NotImplementedError("local is True, but asking the other ranks is not offered")
    return False
