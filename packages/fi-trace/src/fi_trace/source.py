"""Makes a function's text into a module of its own, with every import, helper and constant that it needs."""

import builtins
import inspect
import math
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

_IMPORTED = {"torch", "numpy", *sys.stdlib_module_names} - {"__main__"}  # what comes from anywhere else is copied in


def literal(value: object) -> str:
    """Source text for a number, string, dtype or None, or a container of them."""
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if value is None or type(value) in (bool, int, str, torch.dtype):
        return repr(value)
    if isinstance(value, (tuple, list)):
        items = "".join(f"{literal(item)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(item)}' for key, item in value.items())}}}"
    raise TypeError(f"a {type(value).__name__} cannot be written into a definition's source")


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in scope.get_children():
        yield from _global_names(inner)


def self_contained(function: Callable[..., Any]) -> str:
    """Text that defines `function` under its own name."""
    imports, parts = {"import torch"}, []
    bound: dict[str, object] = {}

    def bind(name: str, value: Any) -> None:
        if name in bound:
            if bound[name] is not value and bound[name] != value:
                raise ValueError(f"{function.__name__} needs two different things that are both named {name}")
            return
        bound[name] = value
        if isinstance(value, ModuleType):
            imports.add(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif not callable(value):
            parts.append(f"{name} = {literal(value)}")
        elif value.__module__.partition(".")[0] in _IMPORTED:
            imports.add(f"from {value.__module__} import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif name != value.__name__:
            bind(value.__name__, value)
            parts.append(f"{name} = {value.__name__}")
        else:
            define(inspect.unwrap(value))

    def define(helper: Any) -> None:
        if not inspect.isfunction(helper) or not helper.__name__.isidentifier():
            raise TypeError(f"{helper!r} must be a function made by `def`, so that its source can be copied")
        text = textwrap.dedent(inspect.getsource(helper)).strip()
        visible = {**helper.__globals__, **inspect.getclosurevars(helper).nonlocals}
        for name in _global_names(symtable.symtable(text, helper.__name__, "exec")):
            if name in visible:
                bind(name, visible[name])
            elif not hasattr(builtins, name):
                raise ValueError(f"{helper.__name__} uses {name}, which its module does not define")
        parts.append(text)

    bind(function.__name__, function)
    return "\n\n\n".join(["\n".join(sorted(imports)), *parts]) + "\n"
