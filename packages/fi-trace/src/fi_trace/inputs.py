"""The inputs of a stored workload, and the kernels that it needs. Executes nothing from the dataset."""

import functools
from typing import Any

import torch

from fi_core import Card, Spec, dry_run
from fi_trace import dtypes
from fi_trace.binding import bind
from fi_trace.dataset import Dataset, Workload
from fi_trace.schema import shape_of


@functools.lru_cache(4)  # a definition's workloads follow each other, and share their large caches
def _random(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int) -> torch.Tensor:
    if device.type == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    generator = torch.Generator(device).manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, device=device).to(dtype)
    return torch.randint(2 if dtype is torch.bool else 120, shape, generator=generator, device=device).to(dtype)


def inputs_of(dataset: Dataset, workload: Workload, device: torch.device) -> dict[str, Any]:
    """Random tensors are the same every time. They are shared, so they must not be written to."""
    stored = dataset.stored_tensors(workload, read=device.type != "meta")
    inputs = {}
    for seed, (key, declaration) in enumerate(workload.definition["inputs"].items()):
        if declaration["shape"] is None:
            inputs[key] = workload.json["inputs"][key]["value"]
        elif key in stored:
            inputs[key] = stored[key].to(device)
        else:
            shape = tuple(shape_of(workload.definition, declaration, workload.json["axes"]))
            inputs[key] = _random(shape, dtypes.named(declaration["dtype"]), device, seed)
    return inputs


def specs_of(dataset: Dataset, workload: Workload, card: str | Card) -> list[Spec]:
    call = bind(workload.definition, inputs_of(dataset, workload, torch.device("meta")), workload.unused_outputs)
    with dry_run(card) as specs:
        call.run()
    return specs
