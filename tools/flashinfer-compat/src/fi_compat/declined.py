"""Questions that SGLang asks with no fallback. The answer no makes it use kernels and transports of its own."""

from collections.abc import Container

import torch

MM_BF16_ARCHS = MM_MXFP8_ARCHS = MXFP8_QUANT_ARCHS = ()


def is_supported_device(device: torch.device, archs: Container[object] = ()) -> bool:
    return False


def is_mnnvl_fabric_supported(device_idx: int) -> bool:
    return False
