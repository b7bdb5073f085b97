"""Gated activations."""

from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, check_or_allocate, check_tensor
from fi_core.operator import Operator
from fi_core.ops.activation import launch, reference
from fi_core.ops.norm.outputs import fp8_block_outputs

__all__ = ["gated_activation_fp8_blocks", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_silu_and_mul = Operator("silu_and_mul", reference=reference.silu_and_mul, launcher=launch.silu_and_mul, writes=["out"])
_gated_activation = Operator(
    "gated_activation", reference=reference.gated_activation, launcher=launch.gated_activation, writes=["out", "scales"]
)


@public
def silu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """Return `silu(input[..., :d]) * input[..., d:]` for an input shaped `[..., 2 * d]`."""
    *rows, both = check_tensor("input", input, FLOATS, 1, 2, 3, 4, 5, 6)  # _result_shape, without the cost of a call
    if both % 2:
        raise _odd_width(input)
    out = check_or_allocate("out", out, input.dtype, (*rows, both // 2), input)
    _silu_and_mul(input, out)
    return out


@public
def gelu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """As `silu_and_mul`, with the exact GELU."""
    return _activate(input, out, "gelu")


@public
def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """As `silu_and_mul`, with GELU's tanh approximation."""
    return _activate(input, out, "gelu_tanh")


@public
def gated_activation_fp8_blocks(
    input: Tensor, activation: str = "silu", *, out: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `activation(input[..., :d]) * input[..., d:]` as e4m3 data and an fp32 scale for each 128 features.

    `input` is 2-D or 3-D, and `activation` is "silu", "gelu" or "gelu_tanh". The results make a
    `Quantized("fp8_1x128", data, scales)`.
    """
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but must be one of {', '.join(_ACTIVATIONS)}")
    out, scales = fp8_block_outputs(input, _result_shape(input, 2, 3), out, scales)
    _gated_activation(input, out, scales, activation, "fp8_1x128")
    return out, scales


def _odd_width(input: Tensor) -> ValueError:
    return ValueError(f"input has shape {tuple(input.shape)}, but needs an even last dimension")


def _result_shape(input: Tensor, *ranks: int) -> tuple[int, ...]:
    *rows, both = check_tensor("input", input, FLOATS, *ranks)
    if both % 2:
        raise _odd_width(input)
    return *rows, both // 2


def _activate(input: Tensor, out: Tensor | None, activation: str) -> Tensor:
    shape = _result_shape(input, 1, 2, 3, 4, 5, 6)
    out = check_or_allocate("out", out, input.dtype, shape, input)
    _gated_activation(input, out, None, activation, None)
    return out
