"""Example calls of the products."""

from functools import partial

from fi_core.examples import Bound, Example, Inputs
from fi_core.formats import quantize_blocks
from fi_gemm.matmul import grouped_linear, linear, prepare
from fi_gemm.quantize import Quantized


def quantized(make: Inputs, format: str, *shape: int) -> Quantized:
    """Made with no operator, so that an example calls only its own."""
    return Quantized(format, *quantize_blocks(make.normal(*shape) / 8, format))


def _plain(make: Inputs) -> Bound:
    return partial(linear, make.normal(7, 512), make.normal(384, 512) / 16, make.normal(384), activation="silu")


def _fp8(make: Inputs) -> Bound:
    return partial(linear, quantized(make, "fp8_1x128", 7, 512), prepare(quantized(make, "fp8_128x128", 384, 512)))


def _experts(make: Inputs) -> Bound:
    weights = prepare(quantized(make, "mxfp4", 4, 192, 576))
    return partial(grouped_linear, make.normal(21, 576), weights, indptr=make.indices([0, 9, 9, 10, 21]))


EXAMPLES: dict[str, Example] = {
    "gated linear layer": _plain,
    "FP8 linear layer": _fp8,
    "MXFP4 experts": _experts,
}
