"""The log of calls that FLASHINFER_LOGLEVEL asks for."""

import datetime
import os
import reprlib
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from math import inf

import torch

from fi_core import settings
from fi_core.cards import is_capturing
from fi_core.observers import Call, Proceed

LEVEL = settings.log_level()
_ARGUMENTS, _STATISTICS = 3, 5
_PIECE = 2**22  # elements summarised at once, since a KV cache may fill the device
_inside = ContextVar("inside_logged_call", default=False)


def log(name: str, call: Call, proceed: Proceed) -> None:
    """Log an outermost call. Its name and arguments are flushed before it runs, so that they survive a crash."""
    if _inside.get():
        return proceed()
    writes = call.operator.writes
    # An output may be memory that was never written, so it is read only afterwards.
    reads = getattr(call.operator, "reads", call.arguments)
    _write(name, (f"{key}: {_describe(value, key in reads)}" for key, value in call.arguments.items()))
    token = _inside.set(True)
    try:
        proceed()
    finally:
        _inside.reset(token)
    if LEVEL >= _ARGUMENTS:
        _write(f"{name} returned", (f"{key}: {_describe(call.arguments[key], True)}" for key in writes))


def _write(heading: str, details: Iterable[str]) -> None:
    lines = [f"[{datetime.datetime.now():%Y-%m-%d %H:%M:%S.%f}] {heading}", *(details if LEVEL >= _ARGUMENTS else ())]
    text, destination = "\n  ".join(lines) + "\n", settings.log_destination()
    if destination in ("stdout", "stderr"):
        print(text, end="", file=getattr(sys, destination), flush=True)
    else:
        with open(destination.replace("%i", str(os.getpid())), "a", encoding="utf-8") as file:
            file.write(text)


def _describe(value: object, has_values: bool) -> str:
    if isinstance(value, (tuple, list)) and any(isinstance(item, torch.Tensor) for item in value):
        return f"[{'; '.join(_describe(item, has_values) for item in value)}]"
    if not isinstance(value, torch.Tensor):
        return reprlib.repr(value)
    text = f"shape={tuple(value.shape)} stride={value.stride()} dtype={value.dtype} device={value.device}"
    if LEVEL < _STATISTICS or not has_values or value.is_meta or not value.numel():
        return text
    return f"{text} {'(values are not read during graph capture)' if is_capturing() else _statistics(value)}"


def _statistics(tensor: torch.Tensor) -> str:
    """The extremes and the mean are those of the finite values."""
    if tensor.dtype is torch.float4_e2m1fn_x2:  # torch cannot convert it
        tensor = tensor.view(torch.uint8)
    rows, parts = tensor.detach() if tensor.ndim else tensor.detach()[None], []
    for piece in torch.split(rows, max(_PIECE * len(rows) // rows.numel(), 1)):
        x = piece.double()
        low, high, total = x.nan_to_num(inf, inf, inf), x.nan_to_num(-inf, -inf, -inf), x.nan_to_num(0, 0, 0)
        parts.append(torch.stack([low.min(), high.max(), total.sum(), x.isnan().sum(), x.isinf().sum()]))
    lows, highs, totals, nans, infs = torch.stack(parts).cpu().T
    mean = totals.sum() / (rows.numel() - nans.sum() - infs.sum())
    return f"min={lows.min():g} max={highs.max():g} mean={mean:g} nan={nans.sum():.0f} inf={infs.sum():.0f}"
