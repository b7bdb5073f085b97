"""The decorators that give a function its `.fi_trace`, and its name in logs and definitions."""

import functools
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, overload

from torch.compiler import is_compiling

from fi_core import call_log, observers, settings
from fi_core.callers import PUBLIC_NAMES, outermost_public_frame

F = TypeVar("F", bound=Callable[..., Any])
_INSTALL = "needs the fi-trace package: install it with `pip install ./packages/fi-trace` from a clone"


def full_name(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


class Function:
    """Stands where an operator would in a `Call` of a function under `flashinfer_api`. Its result is "return"."""

    writes = ("return",)

    def __init__(self, function: Callable[..., Any], template: object) -> None:
        self.name, self.template = full_name(function), template
        parameters = inspect.signature(function).parameters.values()
        self._positional = [x.name for x in parameters if x.kind < x.VAR_POSITIONAL]
        self._rest = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), None)
        self.defaults = {
            x.name: None if x.default is x.empty else x.default for x in parameters if x.kind is not x.VAR_KEYWORD
        }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> observers.Call:
        """Several times faster than `Signature.bind`. Wrong arguments are left for the function to refuse."""
        arguments = {**self.defaults, **kwargs}
        arguments.update(zip(self._positional, args, strict=False))
        if self._rest:
            arguments[self._rest] = args[len(self._positional) :]
        return observers.Call(self, arguments)


def public_name(call: observers.Call) -> str:
    """The outermost public function that is making `call`."""
    frame = None if isinstance(call.operator, Function) else outermost_public_frame()
    return PUBLIC_NAMES[frame.f_code] if frame else call.operator.name


def _fi_trace() -> ModuleType:
    if importlib.util.find_spec("fi_trace") is None:
        raise ModuleNotFoundError(f".fi_trace {_INSTALL}", name="fi_trace")
    return importlib.import_module("fi_trace")


def _offer_fi_trace(function: F) -> F:
    def fi_trace(*args: Any, **kwargs: Any) -> Any:
        """Return the definition of this call, and launch nothing. See `fi_trace.fi_trace`."""
        return _fi_trace().fi_trace(function, *args, **kwargs)

    function.fi_trace = fi_trace  # type: ignore[attr-defined]
    return function


def public(function: F) -> F:
    """Mark a library function that runs operators. Observers hook those, so the function itself is returned."""
    PUBLIC_NAMES[function.__code__] = full_name(function)
    return _offer_fi_trace(function)


@overload
def flashinfer_api(func: F, *, trace: object = None) -> F: ...
@overload
def flashinfer_api(func: None = None, *, trace: object = None) -> Callable[[F], F]: ...
def flashinfer_api(func: Any = None, *, trace: object = None) -> Any:
    """Log a function's calls. With `trace`, a template or a dispatch callable, observers see them like an operator's.

    Without `trace` and with logging off, the function itself is returned.
    """
    if func is None:
        return functools.partial(flashinfer_api, trace=trace)
    subject = func.fi_function = Function(func, trace)
    if init := getattr(trace, "init", None):
        func.fi_init = init
    if trace is None and not call_log.LEVEL:
        return _offer_fi_trace(func)
    notify = _log if trace is None else observers.notify

    @functools.wraps(func)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if not observers.active or is_compiling():
            return func(*args, **kwargs)
        call = subject.bind(args, kwargs)
        notify(call, lambda: call.arguments.update({"return": func(*args, **kwargs)}))
        return call.arguments["return"]

    return _offer_fi_trace(observed)


def _log(call: observers.Call, proceed: observers.Proceed) -> None:
    call_log.log(public_name(call), call, proceed)


def observe_as_the_environment_asks() -> None:
    if variables := settings.tracing_variables():
        if importlib.util.find_spec("fi_trace") is None:
            warnings.warn(f"{' and '.join(variables)} {_INSTALL}. Nothing is traced.", RuntimeWarning, stacklevel=1)
        else:
            importlib.import_module("fi_trace.environment").start()
    if call_log.LEVEL:
        observers.active.append(_log)
