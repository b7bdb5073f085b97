"""Arithmetic on shapes, worked out once for each of them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_compiling

from fi_core import formats

F = TypeVar("F", bound=Callable[..., Any])


def by_shape(function: F) -> F:
    """Cache a pure function of shapes and labels, never of tensors. A compiler, whose sizes are symbols, traces it."""
    cached = functools.lru_cache(4096)(function)

    def call(*arguments: Any) -> Any:
        return function(*arguments) if is_compiling() else cached(*arguments)

    return cast(F, call)


scale_shape = by_shape(formats.scale_shape)
