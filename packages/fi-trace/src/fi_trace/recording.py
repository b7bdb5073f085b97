"""Records the definitions, workloads and counts of real calls."""

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import math
import os
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from multiprocessing.util import Finalize, register_after_fork
from typing import Any

import torch

from fi_core import Call, observe
from fi_core.api import public_name
from fi_core.cards import is_capturing
from fi_core.observers import Proceed
from fi_trace import graphs
from fi_trace.definition import definition_of
from fi_trace.description import Description, Field
from fi_trace.schema import Json
from fi_trace.store import Store
from fi_trace.template import Scalar
from fi_trace.watcher import Watcher

BUDGET_MB = 256
PER_SHAPE = 4
_FLUSH_SECONDS = 1.0  # a server that is killed loses no more counts than this


@contextlib.contextmanager
def record(
    folder: str | os.PathLike[str],
    *,
    budget_mb: float = BUDGET_MB,
    per_shape: float = PER_SHAPE,
    tensors: bool = False,
    max_workloads: float = math.inf,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> Iterator[None]:
    """Add the block's calls to the dataset in `folder`: sizes, scalars and index tensors, within `budget_mb` MiB.

    Of the calls with one definition and shape, the first `per_shape` distinct ones are kept, and then one each time
    that their count doubles. `tensors` also saves activations, weights and outputs. `include` and `exclude` are globs
    for the names of definitions and of public functions.
    """
    for name, limit in dict(budget_mb=budget_mb, per_shape=per_shape, max_workloads=max_workloads).items():
        if not limit > 0:
            raise ValueError(f"{name} is {limit}, but must be above 0")
    for name, globs in dict(include=include, exclude=exclude).items():
        if isinstance(globs, str):
            raise TypeError(f"{name} is the text {globs!r}, but must be a list of globs")
    recorder = _Recorder(Store(folder, budget_mb * 2**20, max_workloads), per_shape, tensors, include, exclude)
    try:
        with graphs.following(), observe(recorder):
            yield
    finally:
        recorder.flush()


@dataclasses.dataclass(eq=False)
class _Shape:
    """The calls of one definition with the same variable sizes."""

    definition: Json
    axes: Json
    unused_outputs: list[str]
    calls: int = 0
    kept: set[str] = dataclasses.field(default_factory=set)


def _is_setting(field: Field) -> bool:
    """Whether an input steers the kernel, and so cannot be random. Others hold users' data."""
    if isinstance(field.spec, Scalar):
        return True
    return field.dtype in (torch.int32, torch.int64) if field.spec.save is None else field.spec.save


class _Recorder:
    def __init__(self, store: Store, per_shape: float, tensors: bool, include: Sequence[str], exclude: Sequence[str]):
        self._store, self._per_shape, self._tensors = store, per_shape, tensors
        self._include, self._exclude = include, exclude
        self._watcher = Watcher(self._prepare)
        self._definitions: dict[str, Json] = {}
        self._shapes: dict[Hashable, _Shape] = {}
        self._lock = threading.RLock()
        self._start_counting()
        os.register_at_fork(after_in_child=self._start_counting)
        # A forked worker ends without leaving the recording's block or running atexit.
        register_after_fork(self, lambda recorder: Finalize(recorder, recorder.flush, exitpriority=0))

    def __call__(self, call: Call, proceed: Proceed) -> None:
        is_real = not any(isinstance(value, torch.Tensor) and value.is_meta for value in call.arguments.values())
        prepared = self._watcher.lookup(call) if is_real else None
        if prepared is None:
            return proceed()
        (description, shape), uuid = prepared, None
        with self._watcher.warning_once(call):
            fields = description.inputs.items()
            values = {key: x.value(call.arguments) for key, x in fields if self._tensors or _is_setting(x)}
            if not is_capturing():
                uuid = self._note(shape, values)
            elif capture := graphs.current():
                # Layers repeat one call, so a graph is given copies for only the first.
                values_at_replay = capture.snapshot(values) if capture.is_new(shape) else None
                capture.after_replay.append(
                    functools.partial(self._note_replay, Call(call.operator, {}), shape, values_at_replay)
                )
        proceed()
        if uuid and self._tensors:
            with self._watcher.warning_once(call):
                self._store.add_outputs(shape.definition, uuid, description.output_values(call.arguments))

    def flush(self) -> None:
        with self._lock:
            calls, over_budget = self._calls, self._over_budget
            self._start_counting()
            if calls or over_budget:
                self._store.add_counts(calls, over_budget)

    def _start_counting(self) -> None:
        self._calls, self._over_budget = collections.Counter[str](), 0
        self._next_flush = time.monotonic() + _FLUSH_SECONDS

    def _prepare(self, call: Call, description: Description) -> tuple[Description, _Shape] | None:
        name, api = description.name, public_name(call)
        names = name, *(api.split(".", depth)[-1] for depth in range(api.count(".") + 1))

        def matches(patterns: Sequence[str]) -> bool:
            return any(fnmatch.filter(names, pattern) for pattern in patterns)

        if matches(self._exclude) or (self._include and not matches(self._include)):
            return None
        if name not in self._definitions:
            definition = definition_of(description, api)
            self._store.add_definition(definition)
            self._definitions[name] = definition
        writes = call.operator.writes
        unused = [
            key for key, x in description.outputs.items() if x.param in writes and call.arguments[x.param] is None
        ]
        shape = _Shape(self._definitions[name], description.var_sizes, unused)
        return description, self._shapes.setdefault((name, *shape.axes.values(), *unused), shape)

    def _note_replay(self, call: Call, shape: _Shape, values: dict[str, Any] | None) -> None:
        with self._watcher.warning_once(call):
            self._note(shape, values)

    def _note(self, shape: _Shape, values: dict[str, Any] | None) -> str | None:
        """Count a call, and store it if it is wanted. Returns the id of a new workload."""
        with self._lock:
            self._calls[shape.definition["name"]] += 1
            if time.monotonic() > self._next_flush:
                self.flush()
            if values is None or 0 in shape.axes.values():
                return None
            shape.calls += 1
            if len(shape.kept) >= self._per_shape and shape.calls.bit_count() > 1:
                return None
            if not self._store.has_room(sum(x.nbytes for x in values.values() if isinstance(x, torch.Tensor))):
                self._over_budget += 1
                return None
            uuid, is_new = self._store.add_workload(shape.definition, shape.axes, values, shape.unused_outputs)
            shape.kept.add(uuid)
            return uuid if is_new else None
