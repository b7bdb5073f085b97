"""The card and the software that a run measures."""

import re
import sys
from importlib import metadata
from typing import NamedTuple

import torch

import fi_core

_MODULES = {  # by distribution
    "fi-core": "fi_core",
    "fi-attention": "fi_attention",
    "fi-dllm": "fi_dllm",
    "fi-gemm": "fi_gemm",
    "torch": "torch",
    "triton": "triton",
    "nvidia-cutlass-dsl": "cutlass",
    "nvidia-cudnn-cu12": "nvidia.cudnn",
    "nvidia-cudnn-cu13": "nvidia.cudnn",
    "flashinfer-python": "flashinfer",
    "flash-attn-4": "flash_attn.cute",
    "sgl-deep-gemm": "deep_gemm",
    "sgl-flash-mla": "flash_mla",
    "humming-kernels": "humming",
}


class Machine(NamedTuple):
    device: torch.device
    full_name: str
    profile: fi_core.Card | None  # the CPU has none, and no kernels to build

    @property
    def card(self) -> str:
        """The card's name in `fi_core.CARDS` if it has one: `h100` for an NVIDIA H100 80GB HBM3."""
        words = re.findall(r"\w+", self.full_name.lower().replace("rtx ", "rtx"))
        known = [name for name in fi_core.CARDS if set(name.split("-")) <= set(words)]
        return max(known, key=len, default="-".join(words))


def current_gpu() -> Machine:
    device = torch.device("cuda", torch.cuda.current_device())
    return Machine(device, torch.cuda.get_device_name(device), fi_core.card_of(device))


def versions() -> dict[str, str]:
    """Imports nothing. A package that is on the path without being installed is known once it has run."""
    found = {"CUDA": torch.version.cuda}
    for distribution, module in _MODULES.items():
        try:
            found[distribution] = metadata.version(distribution)
        except metadata.PackageNotFoundError:
            found[distribution] = getattr(sys.modules.get(module), "__version__", None)
    return {name: str(version) for name, version in found.items() if version}
