"""Which public function is running, and with what. It is read from the stack, so calls pay nothing for it."""

import inspect
import operator
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

PUBLIC_NAMES: dict[CodeType, str] = {}


def outermost_public_frame() -> FrameType | None:
    found, frame = None, inspect.currentframe()
    while frame:
        found, frame = frame if frame.f_code in PUBLIC_NAMES else found, frame.f_back
    return found


def with_origin(name: str, value: object) -> str:
    """For an error about `value`: "k (from kv_cache)" if the user passed it, or its memory, under another name."""
    if is_compiling() or not (frame := outermost_public_frame()):
        return name
    given = list(_arguments(frame))
    tests = operator.is_, _start_together, _share_memory  # the closest first: k and v are often views of one cache
    origins = next(filter(None, ({key for key, x in given if test(x, value)} for test in tests)), set())
    if len(origins) != 1 or origins <= set(re.findall(r"\w+", name)):
        return name
    return f"{name} (from {origins.pop()})"


def _arguments(frame: FrameType) -> Iterator[tuple[str, object]]:
    """Each argument that was given, and each member of one that is a tuple."""
    found = inspect.getargvalues(frame)
    for name in found.args:
        value = found.locals.get(name)
        members = value if isinstance(value, tuple) else ()
        yield from ((name, x) for x in (value, *members) if x is not None)


def _share_memory(a: object, b: object) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.layout is b.layout is torch.strided):
        return False
    return a.untyped_storage() is b.untyped_storage()


def _start_together(a: Any, b: Any) -> bool:
    return _share_memory(a, b) and a.storage_offset() * a.itemsize == b.storage_offset() * b.itemsize
