"""A definition's name: a prefix, the constant sizes, and a suffix for each way in which the call is unusual."""

import hashlib
import re
from collections.abc import Iterator, Mapping

import torch

from fi_trace import dtypes

_LONGEST = 180  # a blob's file name adds 45 characters, and file systems allow 255


def _short(dtype: torch.dtype) -> str:
    return dtypes.name_of(dtype).replace("bfloat", "bf").replace("float", "fp").replace("_", "")


def dtype_suffixes(inputs: Mapping[str, tuple[torch.dtype, torch.dtype | None]]) -> Iterator[str]:
    """From each input's dtype, and the usual one if its template has one.

    Otherwise data is usually bf16, and indices int32. One suffix covers a kind in which all have the same other dtype.
    """
    for kind in torch.bfloat16, torch.int32:
        group = {key: dtype for key, (dtype, usual) in inputs.items() if usual is None and _kind(dtype) is kind}
        if len(set(group.values())) == 1 and kind not in group.values():
            yield _short(group.popitem()[1])
        else:
            yield from (f"{key}_{_short(dtype)}" for key, dtype in group.items() if dtype is not kind)
    yield from (f"{key}_{_short(dtype)}" for key, (dtype, usual) in inputs.items() if usual not in (None, dtype))


def _kind(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype in (torch.int32, torch.int64) else torch.bfloat16


def setting_suffix(name: str, value: object) -> str:
    if isinstance(value, bool):
        return name if value else f"not_{name}"
    text = _short(value) if isinstance(value, torch.dtype) else str(value)
    if isinstance(value, (int, float)):
        return name + text.removesuffix(".0").replace(".", "p").replace("+", "")
    return f"{name}_{text if re.fullmatch('[A-Za-z0-9_]+', text) else _digest(text)}"


def join(parts: list[str]) -> str:
    name = "_".join(parts)
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST - 13]}_{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
