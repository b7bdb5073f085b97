"""What the observers share: descriptions that are made once, and faults that never stop the user's call."""

import contextlib
import enum
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fi_core import Call, Operator
from fi_trace.description import Description, describe

T = TypeVar("T")
_REMEMBERED = 4096
_VALUES = (int, float, str, type(None), torch.dtype, torch.device, enum.Enum)


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (tuple, list)):
        return tuple(map(_key, value))
    # Any other object may have changed since, so its call is described afresh.
    return value if isinstance(value, _VALUES) else object()


class Watcher(Generic[T]):
    """Remembers `prepare(call, description)` for calls with the same shapes, strides, dtypes and settings."""

    def __init__(self, prepare: Callable[[Call, Description], T | None]) -> None:
        self._prepare = prepare
        self._known: dict[Hashable, T | None] = {}
        self._warned: set[tuple[str, type]] = set()

    def lookup(self, call: Call) -> T | None:
        """None for a call that has no definition, or whose template fails."""
        operator, arguments = call
        if isinstance(operator, Operator):  # its arguments are flat, and this runs on every call
            parts = [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in arguments.values()]
        else:
            parts = [(name, _key(value)) for name, value in arguments.items()]
        key = (operator, *parts)
        try:
            return self._known[key]
        except KeyError:
            prepared = None
        with self.warning_once(call):
            if description := describe(call):
                prepared = self._prepare(call, description)
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = prepared
        return prepared

    @contextlib.contextmanager
    def warning_once(self, call: Call) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (fault := (call.operator.name, type(error))) not in self._warned:
                self._warned.add(fault)
                warnings.warn(f"fi-trace skips calls of {call.operator.name}: {error!r}", RuntimeWarning, stacklevel=1)
