"""How long a call takes, in milliseconds."""

import statistics
import time
from collections.abc import Callable

import torch

_SAMPLES = 9
_CPU_SECONDS = 0.01
_FLUSH_BYTES = 256 << 20  # several times any L2


def wall_ms(call: Callable[[], object], device: torch.device) -> float:
    """For references, which wait for the device and so fit in no graph. A slow call is made only once."""
    synchronize, samples = torch.get_device_module(device).synchronize, list[float]()
    while len(samples) < _SAMPLES and sum(samples) < _CPU_SECONDS:
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(samples)


def kernel_ms(call: Callable[[], object], device: torch.device) -> float:
    """On a GPU: one replay of a CUDA graph between two events, with a cold L2. `call` must have run before."""
    if device.type != "cuda":
        return wall_ms(call, device)
    graph, samples = torch.cuda.CUDAGraph(), []
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    with torch.cuda.graph(graph):
        call()
    for _ in range(_SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        flush.zero_()  # also keeps the GPU busy while the replay is being launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(float(start.elapsed_time(end)))
    return statistics.median(samples)
