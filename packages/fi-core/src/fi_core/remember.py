"""Spares a call the checks that an earlier call with the same shapes and dtypes has passed."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from torch.compiler import is_compiling

F = TypeVar("F", bound=Callable[..., Any])
CAPACITY = 1024


def once_per_shapes(check: F) -> F:
    """Cache `check(settings, *tensors)`, which may read only the shape and dtype of each tensor, or that it is None.

    `settings` is a tuple whose members' types are already checked, since 1.0 would find the entry of 1. The result may
    hold no tensor, and is not None. An error is never kept, so its message always comes from the call's own arguments.
    """
    passed: dict[Hashable, Any] = {}

    @functools.wraps(check)
    def remembered(settings: Hashable, *tensors: Any) -> Any:
        if is_compiling():
            return check(settings, *tensors)
        try:
            key = (settings, *[x if x is None else (x.shape, x.dtype) for x in tensors])
            result = passed.get(key)
        except (AttributeError, TypeError, RuntimeError):  # not a tensor, or one whose sizes are symbols or ragged
            return check(settings, *tensors)
        if result is None:
            result = check(settings, *tensors)
            if len(passed) >= CAPACITY:
                passed.clear()
            passed[key] = result
        return result

    return cast(F, remembered)
