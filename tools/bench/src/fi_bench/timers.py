"""The two clocks: GPU time inside a CUDA graph, and CPU time of eager calls."""

import random
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fi_bench.row import Call, Inputs

ROUNDS = 15
SLOW_US, SLOW_ROUNDS = 5000, 3  # so long a call varies little, and more samples would only cost seconds
HOST_BATCH = 200  # few enough launches to fit the driver's queue, so that the CPU never waits for the GPU


class GraphTimer:
    """Replays one call for each set of inputs."""

    def __init__(self, call: Call, sets: Sequence[Inputs]) -> None:
        self._call, self._sets = call, sets  # the graph points into tensors that these own
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._first_output = call(*sets[0])
            for inputs in sets[1:]:
                call(*inputs)

    def first_output(self) -> Any:
        self._graph.replay()
        torch.cuda.synchronize()
        return self._first_output

    def sample_us(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        self._graph.replay()  # keeps the GPU busy while the timed replay is being launched
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(self._sets)

    def summarise(self, samples: list[float]) -> float:
        return statistics.median(samples)


class HostTimer:
    """Makes a batch of eager calls on the first set of inputs."""

    def __init__(self, call: Call, sets: Sequence[Inputs], device: torch.device, batch: int | None = None) -> None:
        self._call, self._inputs, self._device, self._batch = call, sets[0], device, batch or HOST_BATCH

    def first_output(self) -> Any:
        return self._call(*self._inputs)

    def sample_us(self) -> float:
        call, inputs = self._call, self._inputs
        torch.get_device_module(self._device).synchronize()
        start = time.perf_counter()
        for _ in range(self._batch):
            call(*inputs)
        return (time.perf_counter() - start) * 1e6 / self._batch

    def summarise(self, samples: list[float]) -> float:
        return min(samples)  # other processes only ever add time


Timer = GraphTimer | HostTimer


def time_in_turns(timers: Mapping[str, Timer]) -> dict[str, float]:
    """A card at its power limit slows as it works, so each round samples everyone, in a new order."""
    samples: dict[str, list[float]] = {label: [] for label in timers}
    rng = random.Random(0)
    for _ in range(ROUNDS):
        for label in rng.sample(list(timers), len(timers)):
            if len(samples[label]) < SLOW_ROUNDS or min(samples[label]) < SLOW_US:
                samples[label].append(timers[label].sample_us())
    return {label: timer.summarise(samples[label]) for label, timer in timers.items()}
