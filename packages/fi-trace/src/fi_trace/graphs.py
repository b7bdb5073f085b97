"""Follows calls into CUDA graphs, whose replays run no Python.

During a capture, a call's tensors hold nothing yet. So the graph is given copies of them into a buffer of ours, which
is read after each replay.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

BUFFER_BYTES = 16 << 20


@functools.cache
def _buffer(device: int) -> torch.Tensor:
    """Never freed, since a graph keeps writing to it after the recording ends. All graphs share it."""
    with torch.inference_mode(False):
        return torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=torch.device("cuda", device))


class Capture:
    """What one graph holds."""

    def __init__(self) -> None:
        self.after_replay: list[Callable[[], None]] = []
        self._free = _buffer(torch.cuda.current_device())  # allocated before the capture, so outside the graph's pool
        self._seen: set[Hashable] = set()

    def is_new(self, key: Hashable) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def snapshot(self, values: dict[str, Any]) -> dict[str, Any] | None:
        """Copies of the tensors that each replay refreshes, or None if they do not fit."""
        tensors = {key: x for key, x in values.items() if isinstance(x, torch.Tensor) and x.device == self._free.device}
        sizes = [-(-x.nbytes // 16) * 16 for x in tensors.values()]
        if sum(sizes) > len(self._free):
            return None
        *places, self._free = self._free.split_with_sizes([*sizes, len(self._free) - sum(sizes)])
        pairs = zip(tensors.items(), places, strict=True)
        return values | {key: place[: x.nbytes].view(x.dtype).view(x.shape).copy_(x) for (key, x), place in pairs}


_captures: weakref.WeakKeyDictionary[object, Capture] = weakref.WeakKeyDictionary()
_latest: list[Capture] = []
_followers: list[object] = []
_patches = contextlib.ExitStack()


def current() -> Capture | None:
    """The capture that is under way, if it began while graphs were followed."""
    return _latest[-1] if _latest else None


def _patch() -> None:
    graph_type = torch.cuda.CUDAGraph
    begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

    def capture_begin(graph: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> None:
        capture = _captures[graph] = Capture()
        begin(graph, *args, **kwargs)
        _latest[:] = [capture]

    def capture_end(graph: torch.cuda.CUDAGraph) -> None:
        _latest.clear()
        end(graph)

    def replay_and_report(graph: torch.cuda.CUDAGraph) -> None:
        replay(graph)
        for report in _captures[graph].after_replay if graph in _captures else ():
            report()

    methods = dict(capture_begin=capture_begin, capture_end=capture_end, replay=replay_and_report)
    for name, method in methods.items():
        _patches.callback(setattr, graph_type, name, getattr(graph_type, name))
        setattr(graph_type, name, method)
    _patches.callback(_captures.clear)
    _patches.callback(_latest.clear)


@contextlib.contextmanager
def following() -> Iterator[None]:
    """torch has no hook for a replay, so its graph class is patched while any recording runs."""
    if not _followers:
        _patch()
    _followers.append(None)
    try:
        yield
    finally:
        _followers.pop()
        if not _followers:
            _patches.close()
