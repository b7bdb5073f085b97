"""The one operator that talks to other ranks. It launches no kernel of ours."""

import torch
from torch import Tensor

from fi_core.comm import reference
from fi_core.gpu import Gpu
from fi_core.operator import Operator


def check_devices(first_name: str, first: Tensor, **others: object) -> None:
    for name, other in others.items():
        if isinstance(other, Tensor) and other.device != first.device:
            raise ValueError(f"{name} is on {other.device}, but must be on {first.device} with {first_name}")


def check_apart(first_name: str, first: Tensor, second_name: str, second: Tensor) -> None:
    """Refuse two outputs that are one tensor or, where there are addresses, start at the same one."""
    has_address = not (torch.compiler.is_compiling() or first.is_meta) and first.numel() > 0
    if first is second or (has_address and first.data_ptr() == second.data_ptr()):
        raise ValueError(f"{first_name} is also {second_name}, but each needs its own tensor")


@torch.no_grad()
def _communicate(
    input: Tensor, stats: Tensor | None, out: Tensor, stats_out: Tensor | None, fp32_acc: bool, group: str | None
) -> None:
    if stats is None and not fp32_acc and out.is_contiguous():
        return reference.sum_in_place(out.copy_(input), group)  # torch skips the copy of a tensor onto itself
    for target, value in zip((out, stats_out), reference.collective(input, stats, fp32_acc, group), strict=True):
        if target is not None and value is not None:
            target.copy_(value)


def _launch(
    gpu: Gpu,
    input: Tensor,
    stats: Tensor | None,
    out: Tensor,
    stats_out: Tensor | None,
    fp32_acc: bool,
    world_size: int,  # for observers: a group's name means nothing outside its process
    group: str | None,
) -> None:
    check_devices("input", input, stats=stats, out=out, stats_out=stats_out)  # torch would copy between them
    gpu.run_torch(_communicate, input, stats, out, stats_out, fp32_acc, group)


collective = Operator("collective", reference=reference.collective, launcher=_launch, writes=["out", "stats_out"])
