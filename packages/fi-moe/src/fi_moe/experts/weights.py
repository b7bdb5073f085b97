"""A rank's experts, checked once."""

from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import flashinfer_api
from fi_core.checks import FLOATS, check_integer, check_shape, check_tensor
from fi_core.formats import linear_scales
from fi_gemm import Prepared, Quantized, prepare
from fi_gemm.parts import as_given

# To the products' names.
_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "relu2": "relu2"}
_PAIRINGS = ("up_first", "gate_first", "alternating")


class Operands(NamedTuple):
    """The operators' arguments that describe the experts, in order. launch.py says what they mean."""

    w1: Tensor
    w1_scales: Tensor | None
    w1_factor: Tensor | None
    b1: Tensor | None
    w2: Tensor
    w2_scales: Tensor | None
    w2_factor: Tensor | None
    b2: Tensor | None
    alpha: Tensor | None
    beta: Tensor | None
    limit: Tensor | None
    gate_factor: Tensor | None
    mid_factor: Tensor | None
    out_factor: Tensor | None
    w_format: str | None
    w1_layout: str | None
    w2_layout: str | None
    w1_order: str | None
    w2_order: str | None
    pairing: str
    activation: str
    first_expert: int
    w_constant: bool
    w_fits_fp16: bool


class Experts(NamedTuple):
    """What `prepare_experts` returns. All but `operands` is public."""

    local_experts: int
    total_experts: int | None
    hidden_size: int
    intermediate_size: int
    format: str | None
    operands: Operands


@flashinfer_api
def prepare_experts(
    w1: Tensor | Quantized,
    w2: Tensor | Quantized,
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "swiglu",
    pairing: str = "up_first",
    alpha: Tensor | float | None = None,
    beta: Tensor | float | None = None,
    limit: Tensor | float | None = None,
    intermediate_scale: Tensor | float | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
) -> Experts:
    """Check and repack `w1 [E, 2I, H]` and `w2 [E, H, I]`, the experts from `first_expert` on, for `moe`.

    `activation` is "swiglu", "geglu", "geglu_tanh", or "relu2" with `w1 [E, I, H]`. `pairing` says where `w1` and `b1`
    have their rows: "up_first", "gate_first", or "alternating" from a gate on, which alone needs a copy.
    The result may share memory with the arguments, which must never be written again.
    """
    if pairing not in _PAIRINGS[: 1 if activation == "relu2" else 3]:
        raise ValueError(f"pairing is {pairing!r}, but must be {' or '.join(_PAIRINGS)}, and the first with relu2")
    for name, number in ("limit", limit), ("intermediate_scale", intermediate_scale):
        if isinstance(number, (float, Real)) and not float(number) > 0:
            raise ValueError(f"{name} is {number}, but must be positive")
    first, second = as_given(w1, "w1"), as_given(w2, "w2")
    alpha, beta, limit = (_as_tensor(x, first.data) for x in (alpha, beta, limit))
    experts = as_experts(first, second, b1=b1, b2=b2, activation=activation)  # before anything is repacked
    if pairing == "alternating":
        w1, b1, pairing = _unzip_weight(w1), None if b1 is None else _unzip(b1), "gate_first"
    first, second = prepare(w1), prepare(w2)
    if (mid_factor := _as_tensor(intermediate_scale, first.data)) is not None:
        if experts.format != "fp8":
            raise ValueError(f"intermediate_scale was given, but needs weights in fp8, not {_describe(first)}")
        mid_factor = by_expert("intermediate_scale", mid_factor, experts.local_experts)
        second = second._replace(factor=(1 if second.factor is None else second.factor) / mid_factor[:, None])
    return as_experts(
        first, second, b1=b1, b2=b2, activation=activation, pairing=pairing, alpha=alpha, beta=beta, limit=limit,
        mid_factor=mid_factor, first_expert=first_expert, total_experts=total_experts,
    )  # fmt: skip


def as_experts(
    w1: Prepared,
    w2: Prepared,
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "swiglu",
    pairing: str = "up_first",
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
    limit: Tensor | None = None,
    gate_factor: Tensor | None = None,
    mid_factor: Tensor | None = None,
    out_factor: Tensor | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
) -> Experts:
    """Checks, and copies nothing. The caller has checked that the rows fill any shuffle or runs of 32."""
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but must be one of {', '.join(_ACTIVATIONS)}")
    count, hidden_size, intermediate_size = _check_weights(w1, w2, activation)
    for name, bias, weight in ("b1", b1, w1), ("b2", b2, w2):
        if bias is not None:
            check_shape(name, bias, FLOATS, weight.shape[:2])
    numbers = dict(
        alpha=alpha, beta=beta, limit=limit, gate_factor=gate_factor, mid_factor=mid_factor, out_factor=out_factor
    )
    for name, number in numbers.items():
        if number is not None:
            if activation != "swiglu" and name in ("alpha", "beta", "limit"):
                raise ValueError(f"{name} was given, but only swiglu has one, not {activation}")
            numbers[name] = by_expert(name, number, count)
    alpha, beta, limit, gate_factor, mid_factor, out_factor = numbers.values()
    operands = Operands(
        w1.data, w1.scales, w1.factor, b1, w2.data, w2.scales, w2.factor, b2, alpha, beta, limit, gate_factor,
        mid_factor, out_factor, w1.format, w1.layout, w2.layout, w1.order, w2.order,
        "up_first" if activation == "relu2" else pairing, _ACTIVATIONS[activation],
        check_integer("first_expert", first_expert, 0, 2**31 - 1 - count), w1.is_constant and w2.is_constant,
        w1.fits_fp16 and w2.fits_fp16,
    )  # fmt: skip
    if total_experts is not None:
        check_integer("total_experts", total_experts, first_expert + count)
    return Experts(count, total_experts, hidden_size, intermediate_size, w1.format, operands)


def _check_weights(w1: Prepared, w2: Prepared, activation: str) -> tuple[int, int, int]:
    if len(w2.shape) != 3 or 0 in w2.shape:
        raise ValueError(f"w2 has shape {tuple(w2.shape)}, but needs 3 dimensions, none of them empty")
    count, hidden_size, intermediate_size = w2.shape
    needed = count, intermediate_size * (1 if activation == "relu2" else 2), hidden_size
    if tuple(w1.shape) != needed:
        raise ValueError(f"w1 has shape {tuple(w1.shape)}, but needs {needed} for {activation} and this w2")
    if w1.format != w2.format or w1.data.dtype is not w2.data.dtype:
        raise ValueError(f"w2 is {_describe(w2)}, but needs to be {_describe(w1)}, as w1 is")
    return count, hidden_size, intermediate_size


def _describe(weight: Prepared) -> str:
    return f"{weight.data.dtype}" if weight.format is None else f"{weight.format} in {weight.data.dtype}"


def _as_tensor(number: Tensor | float | None, like: Tensor) -> Tensor | None:
    return like.new_full((1,), number, dtype=torch.float32) if isinstance(number, (float, Real)) else number


def by_expert(name: str, numbers: Tensor, count: int) -> Tensor:
    """As `[1]` or `[count]`."""
    shape = check_tensor(name, numbers, (torch.float32,))
    if shape != (count,) and numbers.numel() != 1:
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs one element or ({count},)")
    return numbers if len(shape) == 1 else numbers.view(1)


def _unzip(tensor: Tensor) -> Tensor:
    """The even rows, then the odd ones."""
    return torch.unflatten(tensor, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def _unzip_weight(w1: Tensor | Quantized) -> Tensor | Quantized:
    if not isinstance(w1, Quantized):
        return _unzip(w1)
    if w1.format == "fp8_128x128":
        raise ValueError("pairing is 'alternating', but w1 in fp8_128x128 needs up_first or gate_first")
    scales, factor = w1.scales, w1.factor
    if scales is not None:
        scales = _unzip(linear_scales(scales, w1.shape, w1.format, w1.layout))
    if factor is not None and factor.ndim == 3 and factor.numel() != 1:
        factor = _unzip(factor)
    return Quantized(w1.format, _unzip(w1.data), scales, factor)
