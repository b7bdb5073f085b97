"""Runs another kernel in place of ours, for the calls whose definition has a given name."""

import collections
import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fi_core import Call, Operator, observe
from fi_core.observers import Proceed
from fi_trace import dtypes
from fi_trace.dataset import Dataset
from fi_trace.description import Description, as_tuple
from fi_trace.solution import INSTALLED_AUTHOR, Solution
from fi_trace.watcher import Watcher

Replacements = Mapping[str, Any] | str | os.PathLike[str]
_enabled = contextlib.ExitStack()
_counts: dict[str, collections.Counter[str]] = {"hits": collections.Counter(), "misses": collections.Counter()}
_kernels: dict[str, Callable[..., Any]] | None = None


def enable_apply(replacements: Replacements) -> None:
    """Swap kernels until `disable_apply`, and count from zero.

    `replacements` maps a definition's name to a Solution, or to a callable like its `run`. It may also be a dataset's
    folder that has at most one solution for each definition. Solutions are code: use only those that you trust.
    """
    global _kernels
    chosen = replacements if isinstance(replacements, Mapping) else _solutions_in(replacements)
    kernels = {name: _as_kernel(name, replacement) for name, replacement in chosen.items()}
    disable_apply()
    for counter in _counts.values():
        counter.clear()
    lookup = Watcher[Description](lambda call, description: description).lookup

    def swap(call: Call, proceed: Proceed) -> None:
        if (description := lookup(call)) is None:
            return proceed()
        kernel = kernels.get(description.name)
        _counts["misses" if kernel is None else "hits"][description.name] += 1
        return proceed() if kernel is None else _run(kernel, description, call, proceed)

    _enabled.enter_context(observe(swap, innermost=True))
    _kernels = kernels


def disable_apply() -> None:
    """Undo `enable_apply`, so that every call runs its installed kernel."""
    global _kernels
    _enabled.close()
    _kernels = None


def is_enabled() -> bool:
    """Whether `enable_apply` is in effect."""
    return _kernels is not None


def stats() -> dict[str, dict[str, int]]:
    """The "hits" and "misses" of each definition since the last `enable_apply`."""
    return {kind: dict(counter) for kind, counter in _counts.items()}


@contextlib.contextmanager
def applied(replacements: Replacements) -> Iterator[None]:
    """`enable_apply` for one block. Replacements that were enabled before it come back, with their counts."""
    outer, counts = _kernels, stats()
    enable_apply(replacements)
    try:
        yield
    finally:
        disable_apply()
        if outer is not None:
            enable_apply(outer)
            for kind, counter in _counts.items():
                counter.update(counts[kind])


def _solutions_in(folder: str | os.PathLike[str]) -> dict[str, Any]:
    dataset = Dataset(folder)
    if not dataset.has("solutions"):
        raise ValueError(f"{folder} has no solutions/ folder")
    chosen: dict[str, Any] = {}
    for name, solution in dataset.solutions().items():
        if solution["author"] == INSTALLED_AUTHOR:
            continue
        if (other := chosen.setdefault(solution["definition"], solution)) is not solution:
            raise ValueError(f"{folder} has both {other['name']} and {name} for {other['definition']}, but needs one")
    for problem in dataset.problems:
        warnings.warn(f"fi-trace skips {problem}", RuntimeWarning, stacklevel=1)
    return chosen


def _as_kernel(name: str, replacement: Any) -> Callable[..., Any]:
    if isinstance(replacement, dict) or hasattr(replacement, "model_dump"):
        replacement = Solution(replacement)
    if not callable(replacement):
        raise TypeError(
            f"the replacement for {name} is a {type(replacement).__name__}, but must be a callable or a Solution"
        )
    if isinstance(replacement, Solution) and replacement.json["definition"] != name:
        raise ValueError(f"the replacement for {name} is a solution of {replacement.json['definition']}")
    kernel: Callable[..., Any] = replacement
    return kernel


def _run(kernel: Callable[..., Any], description: Description, call: Call, proceed: Proceed) -> None:
    inputs = list(description.input_values(call.arguments).values())
    targets, fields = description.output_values(call.arguments), description.outputs.values()
    writes = call.operator.writes if isinstance(call.operator, Operator) else ()
    if {name for name in writes if call.arguments[name] is not None} - {field.param for field in fields}:
        # A canonical definition can lack an output, as the fused norm lacks its residual, so ours must supply it.
        # Either kernel may work in place, so the replacement gets copies.
        inputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        proceed()
    if isinstance(kernel, Solution) and kernel.takes_outputs:
        results = tuple(_buffer(description, key, target, inputs) for key, target in targets.items())
        kernel(*inputs, *results)
    else:
        results = as_tuple(kernel(*inputs))
        _check_results(description, results)
    pairs = zip(targets.values(), results, strict=True)
    outputs = [result if target is None else target.copy_(result.detach()) for target, result in pairs]
    if not isinstance(call.operator, Operator):
        real = [output.view(field.dtype) for output, field in zip(outputs, fields, strict=True)]
        call.arguments["return"] = tuple(real) if len(real) > 1 else real[0]


def _shape(description: Description, key: str) -> tuple[int, ...]:
    return tuple(description.sizes[name] for name in description.template.outputs[key].dim_names)


def _buffer(description: Description, key: str, target: torch.Tensor | None, inputs: list[Any]) -> torch.Tensor:
    """The caller's own tensor, unless it is absent, strided or also an input, which no solution expects."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    taken = {x.untyped_storage().data_ptr() for x in tensors}
    if target is not None and target.is_contiguous() and target.untyped_storage().data_ptr() not in taken:
        return target
    dtype = dtypes.named(dtypes.declared(description.outputs[key].dtype))
    return tensors[0].new_empty(_shape(description, key), dtype=dtype)


def _check_results(description: Description, results: tuple[Any, ...]) -> None:
    got = [
        (tuple(x.shape), dtypes.name_of(x.dtype)) if isinstance(x, torch.Tensor) else type(x).__name__ for x in results
    ]
    wanted = {key: (_shape(description, key), dtypes.declared(x.dtype)) for key, x in description.outputs.items()}
    if got != list(wanted.values()):
        raise ValueError(f"the replacement for {description.name} returned {got}, but must return {wanted}")
