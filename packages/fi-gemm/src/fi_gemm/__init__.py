"""Quantisers and matrix products."""

from fi_gemm._version import __version__
from fi_gemm.quantize import Quantized

__all__ = [
    "Quantized",
    "__version__",
]
