"""Who watches operator calls: the log, tracing, and anything that a user adds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fi_core.api import Function
    from fi_core.operator import Operator


class Call(NamedTuple):
    """What an observer sees: an operator and its arguments by name, outputs included."""

    operator: "Operator | Function"
    arguments: dict[str, Any]


Proceed = Callable[[], None]
Observer = Callable[[Call, Proceed], None]
active: list[Observer] = []  # innermost first; while it is empty, an operator does not call `notify`
_watching: ContextVar[Sequence[Observer]] = ContextVar("watching", default=active)


def notify(call: Call, proceed: Proceed) -> None:
    for observer in _watching.get():
        proceed = partial(observer, call, proceed)
    token = _watching.set(())
    try:
        proceed()
    finally:
        _watching.reset(token)


def notify_unless_ignored(
    operator: "Operator", values: tuple[Any, ...], run: Callable[[tuple[Any, ...]], None]
) -> None:
    for observer in _watching.get():
        ignores = getattr(observer, "ignores", None)
        if not (ignores and ignores(operator, values)):
            return notify(Call(operator, operator.by_name(values)), partial(run, values))
    token = _watching.set(())
    try:
        run(values)
    finally:
        _watching.reset(token)


@contextlib.contextmanager
def observe(observer: Observer, *, innermost: bool = False) -> Iterator[None]:
    """Hand each outermost operator call, on any thread, to `observer(call, proceed)`.

    `proceed()` runs the call. An observer that does not call it must write the outputs itself, and should be
    `innermost`, so that the others still see the call. One with a method `ignores(operator, values)` need not be
    called where that is true, which spares the making of a `Call`.
    """
    active.insert(0 if innermost else len(active), observer)
    try:
        yield
    finally:
        active.remove(observer)


@contextlib.contextmanager
def _watched_only_by(*observers: Observer) -> Iterator[None]:
    token = _watching.set(observers)
    try:
        yield
    finally:
        _watching.reset(token)


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Hide this thread's calls in the block, such as a warm-up, from every observer."""
    return _watched_only_by()


@contextlib.contextmanager
def list_calls() -> Iterator[list[Call]]:
    """List this thread's operator calls in the block, and run none of them."""
    calls: list[Call] = []
    with observe(lambda call, proceed: proceed()), _watched_only_by(lambda call, proceed: calls.append(call)):
        yield calls
