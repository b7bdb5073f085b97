"""An operator: a name, a PyTorch reference for the CPU and a launcher for the GPU."""

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch.compiler import is_compiling

from fi_core import device_errors
from fi_core.callers import with_origin
from fi_core.gpu import gpu_finder
from fi_core.observers import active as _observers
from fi_core.observers import notify_unless_ignored

OPERATORS: dict[str, "Operator"] = {}
_LIBRARY = torch.library.Library("fi", "FRAGMENT")  # type: ignore[no-untyped-call]


class Operator:
    """Runs on checked arguments, writes into tensors that its caller made, and returns nothing.

    `launcher(gpu, *arguments)` fixes the signature, and its annotations the `torch.library` schema. The first argument
    is a tensor, whose device picks the backend. `reference` takes the arguments that it names and returns a value for
    each name in `writes`; one that it updated in place is not copied again.
    """

    def __init__(
        self, name: str, *, reference: Callable[..., Any], launcher: Callable[..., None], writes: Sequence[str]
    ) -> None:
        self.name, self.reference, self.launcher, self.writes = name, reference, launcher, tuple(writes)
        without_gpu = functools.partial(launcher, None)
        parameters = inspect.signature(without_gpu).parameters
        self.parameters = tuple(parameters)
        self._floats = {name: x.annotation for name, x in parameters.items() if x.annotation in (float, float | None)}
        self._written = [self.parameters.index(name) for name in writes]
        self.reads = tuple(inspect.signature(reference).parameters)

        without_gpu.__globals__ = launcher.__globals__  # type: ignore[attr-defined]  # infer_schema reads it
        _LIBRARY.define(name + torch.library.infer_schema(without_gpu, mutates_args=writes))  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, self._run_eagerly, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, lambda *_: None, "Meta")  # type: ignore[no-untyped-call]
        self._traceable = getattr(torch.ops.fi, name).default
        device_errors.register(name, self.parameters)
        OPERATORS[name] = self

    def __call__(self, *arguments: Any) -> None:
        if is_compiling():
            self._traceable(*arguments)
        elif _observers:
            notify_unless_ignored(self, arguments, self._run)
        else:
            self._run(arguments)

    def expected(self, arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
        """The reference's value for each tensor that this call writes."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            values = self.reference(*(arguments[name] for name in self.reads))
        pairs = zip(self.writes, values if isinstance(values, tuple) else (values,), strict=True)
        return {name: value for name, value in pairs if arguments[name] is not None}

    def _run_eagerly(self, *arguments: Any) -> None:
        notify_unless_ignored(self, arguments, self._run)

    def _run(self, arguments: tuple[Any, ...]) -> None:
        for index in self._written:
            if (x := arguments[index]) is not None and not x.is_contiguous() and 0 in x.stride():
                self._refuse_repeats(self.parameters[index], x)
        gpu = gpu_finder.get()(arguments[0])
        if gpu is None:
            return self._run_reference(self.by_name(arguments))
        try:
            self.launcher(gpu, *arguments)
        except (ValueError, TypeError, RuntimeError):
            # Compiled launchers refuse mixed devices and wrong types at no cost in Python; this adds the wording.
            self._check_kinds(self.by_name(arguments))
            raise

    def _run_reference(self, arguments: dict[str, Any]) -> None:
        device = self._check_kinds(arguments)
        if device.type == "meta":
            return
        for name, value in self.expected(arguments).items():
            if value is not arguments[name]:
                arguments[name].detach().copy_(value)

    def by_name(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.parameters, arguments, strict=True))

    def _refuse_repeats(self, name: str, x: torch.Tensor) -> None:
        if any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True)):
            problem = f"has strides {x.stride()}, but is written, so its elements may not share memory"
            raise ValueError(f"{self.name}: {with_origin(name, x)} {problem}")

    def _check_kinds(self, arguments: dict[str, Any]) -> torch.device:
        for name, kind in self._floats.items():
            if not isinstance(arguments[name], Real | kind):
                raise TypeError(f"{self.name}: {name} is a {type(arguments[name]).__name__}, but must be a float")
        (first, device), *others = ((n, x.device) for n, x in arguments.items() if isinstance(x, torch.Tensor))
        for name, other in others:
            if other != device:
                name, first = with_origin(name, arguments[name]), with_origin(first, arguments[first])
                raise ValueError(f"{self.name}: {name} is on {other}, but must be on {device} with {first}")
        return device
