"""Quantisers and matrix products."""

from fi_gemm._version import __version__

__all__ = [
    "__version__",
]
