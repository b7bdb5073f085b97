"""Holds each use against what the module `flashinfer` offers."""

import enum
import functools
import importlib
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fi_compat.scan.uses import WRAPPER, Use

_MISSING = object()
_PASS_KEYWORDS_ON = {"run_return_lse": "run", "forward_return_lse": "forward"}


class Gap(NamedTuple):
    use: Use
    what: str  # `name`, or `name(keyword=)`
    is_name: bool


@functools.cache
def _resolve(name: str) -> Any:
    parent, _, last = name.rpartition(".")
    if not parent:
        return importlib.import_module(name)
    owner = _resolve(parent)
    return _MISSING if owner is _MISSING else getattr(owner, last, _MISSING)


def _signatures(function: Any) -> Iterator[inspect.Signature]:
    """A wrapper's method may pass what it does not name on to another."""
    if not inspect.ismethod(function):
        yield inspect.signature(function)
        return
    wrapper, name = function.__self__, _PASS_KEYWORDS_ON.get(function.__name__, function.__name__)
    for owner in type(wrapper).__mro__:
        if name in vars(owner):
            yield inspect.signature(vars(owner)[name].__get__(wrapper))


def _refused(function: Any, use: Use) -> list[str]:
    """The arguments of this use that `function` has no place for."""
    if not (use.keywords or use.positionals) or isinstance(function, enum.EnumType) or not callable(function):
        return []
    refused, too_many = list(use.keywords), False
    for signature in _signatures(function):
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        refused = [keyword for keyword in refused if keyword not in signature.parameters]
        room = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
        too_many = use.positionals > room and inspect.Parameter.VAR_POSITIONAL not in kinds
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            return [f"{keyword}=" for keyword in refused] + [f"{use.positionals} positionals"] * too_many
    return []


def _wrappers_by_file(uses: list[Use]) -> dict[str, list[Any]]:
    """An instance of each kind of wrapper that a file names, so that attributes set in constructors show."""
    from fi_attention.adapters import Wrapper

    found: dict[str, list[Any]] = defaultdict(list)
    for file, name in dict.fromkeys((use.file, use.name) for use in uses if use.name.endswith("Wrapper")):
        if name.startswith("flashinfer") and isinstance(kind := _resolve(name), type) and issubclass(kind, Wrapper):
            wrapper = kind.__new__(kind)
            needs_only_a_workspace = "use_cuda_graph" in inspect.signature(kind).parameters
            (kind if needs_only_a_workspace else Wrapper).__init__(wrapper, torch.empty(0))
            found[file].append(wrapper)
    return found


def find_gaps(uses: list[Use]) -> Iterator[Gap]:
    """A use of a variable that holds a wrapper passes if it fits any of the kinds that its file names."""
    wrappers = _wrappers_by_file(uses) if any(use.through == WRAPPER for use in uses) else {}
    for use in uses:
        if use.through == WRAPPER:
            targets = [getattr(x, use.name.split(".")[1], _MISSING) for x in wrappers.get(use.file, [])]
        else:
            targets = [] if _resolve(use.through) is _MISSING else [_resolve(use.name)]
        if present := [target for target in targets if target is not _MISSING]:
            for argument in min((_refused(target, use) for target in present), key=len):
                yield Gap(use, f"{use.name}({argument})", False)
        elif targets:
            yield Gap(use, use.name, True)
