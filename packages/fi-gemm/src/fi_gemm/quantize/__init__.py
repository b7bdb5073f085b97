"""Quantised values, and the operators that make and read them."""

from fi_gemm.quantize.value import Quantized

__all__ = ["Quantized"]
