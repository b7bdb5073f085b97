"""The tolerance rule, and Triton's interpreter as a stand-in for a GPU."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from fi_core.cards import Card
from fi_core.gpu import Gpu, Grid, redirect
from fi_core.jit.spec import LONG, Spec, View

# The hardware's exp2, log2 and rsqrt, and sums taken in another order, cost fp32 results their last few bits.
_FINEST_STEP = 2.0**-17


def widened_copy(value: Any, device: torch.device | str) -> Any:
    """A reference's argument: a copy of a tensor, in fp32 if it had 16 bits. Other values pass through."""
    if not isinstance(value, torch.Tensor):
        return value
    dtype = torch.float32 if value.dtype in (torch.bfloat16, torch.float16) else value.dtype
    return value.to(device, dtype, copy=True)


def error_ratio(actual: torch.Tensor, exact: torch.Tensor, baseline: torch.Tensor | None = None) -> float:
    """The error of `actual` over what is allowed; up to 1 passes.

    `exact` is the result in higher precision. `baseline` is PyTorch's result in the precision under test, by default
    `exact` rounded once. Each row's worst error may be twice the baseline's plus one rounding step of the row's largest
    value, and the RMS error twice the baseline's plus a quarter of a step. NaN, infinities and integers must be equal.
    """
    if actual.shape != exact.shape:
        raise AssertionError(f"shape {tuple(actual.shape)}, expected {tuple(exact.shape)}")
    exact = exact.to(actual.device)
    if not actual.is_floating_point() or actual.numel() == 0:
        return 0.0 if torch.equal(actual, exact.to(actual.dtype)) else torch.inf
    limits = torch.finfo(actual.dtype)
    step = max(limits.eps, _FINEST_STEP)
    rounded = exact.to(actual.dtype).double()
    baseline = rounded if baseline is None else baseline.to(actual.device).double()
    actual, exact, finite = actual.double(), exact.double(), rounded.isfinite()
    if not torch.where(finite, actual.isfinite(), (actual == rounded) | (actual.isnan() & rounded.isnan())).all():
        return torch.inf
    error, usual, size = (x.where(finite, 0).abs() for x in (actual - exact, baseline - exact, exact))
    usual, size = usual.nan_to_num(0, 0), size.clamp(min=limits.smallest_normal)
    worst = error.amax(-1) / (2 * usual.amax(-1) + step * size.amax(-1))
    overall = error.norm() / (2 * usual.norm() + step / 4 * size.norm())
    return max(worst.max().item(), float(overall))


def assert_matches(actual: torch.Tensor, exact: torch.Tensor, baseline: torch.Tensor | None = None) -> None:
    """Fail unless `actual` is as close to `exact` as `error_ratio` demands."""
    ratio = error_ratio(actual, exact, baseline)
    if not ratio <= 1:
        got, wanted = actual.double().cpu(), exact.double().cpu()
        error = (got - wanted).abs().nan_to_num(torch.inf).masked_fill(got.isclose(wanted, 0, 0, equal_nan=True), 0)
        place = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
        raise AssertionError(f"{ratio:.3g} times the allowed error; at {place} {got[place]}, expected {wanted[place]}")


class _Interpreter(Gpu):
    def launch(self, spec: Spec, grid: Grid, *arguments: Any) -> None:
        import triton.language as tl

        from fi_core.kernels.parts import Tensor

        def convert(kind: object, value: Any) -> Any:
            if not isinstance(kind, View):
                return kind and value
            wanted = tuple(
                size if fixed in (None, LONG) else fixed for fixed, size in zip(kind.shape, value.shape, strict=True)
            )
            if (f"torch.{kind.dtype}", wanted) != (str(value.dtype), value.shape):
                raise ValueError(f"{spec.name} needs {kind}, but got {value.dtype} {tuple(value.shape)}")
            shape = tuple(
                size if fixed in (None, LONG) else tl.constexpr(fixed)
                for fixed, size in zip(kind.shape, wanted, strict=True)
            )
            # As on the oldest GPUs: the interpreter does not round to e4m3 as newer ones do.
            return Tensor(value.view(torch.uint8) if kind.dtype == "float8_e4m3fn" else value, shape, value.stride())

        kernel = getattr(importlib.import_module(spec.module), spec.name)
        pairs = zip(spec.arguments.values(), arguments, strict=True)
        kernel[grid](*(convert(*pair) for pair in pairs), **spec.constants)

    def has(self, spec: Spec) -> bool:
        return False


@contextlib.contextmanager
def interpret(card: Card = Card(90, 2, 232_448)) -> Iterator[None]:  # noqa: B008  # a Card is immutable
    """Run the block's CPU tensors through the Triton kernels, slowly. Use fp16 or fp32: bf16 rounds wrongly there."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("set TRITON_INTERPRET=1 before Triton is imported")
    gpu = _Interpreter(card)
    with redirect(lambda _: gpu):
        yield
