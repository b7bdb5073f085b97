"""FlashInfer's decorators with which a program declares where its own functions run."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

Check = Callable[..., bool]


class BackendSupportedError(Exception):
    """The backend is unknown, or does not serve this GPU."""


def supported_compute_capability(supported_ccs: Iterable[int]) -> Callable[[Check], Check]:
    """Tag a check with the architectures, such as 90, that its backend serves."""
    capabilities = set(supported_ccs)
    if any(type(cc) is not int for cc in capabilities):
        raise TypeError(f"supported_ccs is {capabilities}, but must hold integers")

    def tag(check: Any) -> Check:
        check.is_compute_capability_supported = capabilities.__contains__
        return check  # type: ignore[no-any-return]

    return tag


def _serves(check: Check | None, cc: int | None) -> bool:
    """A check without a tag serves any architecture."""
    is_supported = getattr(check, "is_compute_capability_supported", None)
    return cc is None or is_supported is None or is_supported(cc)


def _capability(arguments: Iterable[object]) -> int | None:
    tensor = next((x for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda), None)
    if tensor is None:
        return None
    major, minor = torch.cuda.get_device_capability(tensor.device)
    return 10 * major + minor


def _passes(check: Check, arguments: dict[str, Any]) -> bool:
    try:
        return check(**arguments)
    except ValueError:
        return False


def backend_requirement(
    backend_checks: Mapping[str, Check],
    common_check: Check | None = None,
    heuristic_func: Callable[..., list[str]] | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Check each call's `backend`, GPU and arguments, unless it passes `skip_check=True`.

    For `backend="auto"`, `heuristic_func(backends, **arguments)` ranks those that pass, and the function finds them in
    its own `suitable_auto_backends`.
    """

    def is_backend_supported(backend: str, cc: int | None = None) -> bool:
        return backend in backend_checks and _serves(backend_checks[backend], cc)

    def is_compute_capability_supported(cc: int | None) -> bool:
        return any(_serves(check, cc) for check in backend_checks.values() or [common_check])

    def rank(arguments: dict[str, Any], cc: int | None) -> list[str]:
        passed = [name for name, check in backend_checks.items() if _serves(check, cc) and _passes(check, arguments)]
        return passed if heuristic_func is None else heuristic_func(passed, **arguments)

    def require(name: str, arguments: dict[str, Any], cc: int | None) -> None:
        backend = arguments.get("backend", "auto") if backend_checks else "auto"
        if not (is_compute_capability_supported(cc) if backend == "auto" else is_backend_supported(backend, cc)):
            raise BackendSupportedError(f"{name} does not support backend {backend!r} on compute capability {cc}")
        for check in common_check, backend_checks.get(backend):
            if check is not None and not check(**arguments):
                raise ValueError(f"The arguments of {name} are refused by {getattr(check, '__name__', check)}")

    def decorate(function: Callable[..., Any]) -> Any:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(*args: Any, skip_check: bool = False, **options: Any) -> Any:
            bound = signature.bind(*args, **options)
            bound.apply_defaults()
            cc = _capability(bound.arguments.values())
            if not skip_check:
                require(function.__name__, bound.arguments, cc)
            if backend_checks and bound.arguments.get("backend") == "auto":
                ranked = vars(checked)["suitable_auto_backends"] = rank(bound.arguments, cc)
                if not ranked and not skip_check:
                    raise BackendSupportedError(f"No backend of {function.__name__} serves these arguments")
            return function(*args, **options)

        vars(checked).update(
            is_backend_supported=is_backend_supported, is_compute_capability_supported=is_compute_capability_supported
        )
        return checked

    return decorate
