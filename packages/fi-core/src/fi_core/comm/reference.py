"""`group` is the name of a process group. With None, the process is alone and gets back what it gave."""

import torch


def sum_in_place(total: torch.Tensor, group: str | None) -> None:
    if group is not None:
        torch.distributed.all_reduce(total, group=_named(group))


def _named(group: str) -> "torch.distributed.ProcessGroup":
    return torch.distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined, arg-type]


def _all_to_all(input: torch.Tensor, stats: torch.Tensor, group: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Both tensors travel as the bytes of one message, since a small exchange costs only its latency."""
    *outer, ranks, width = input.shape
    stats_bytes = stats.shape[-1] * stats.itemsize

    def parts(message: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = message.movedim(0, -2)
        return rows[..., stats_bytes:].view(input.dtype), rows[..., :stats_bytes].view(stats.dtype)

    sent = input.new_empty((ranks, *outer, stats_bytes + width * input.itemsize), dtype=torch.uint8)
    for part, values in zip(parts(sent), (input, stats), strict=True):
        part.copy_(values)
    if group is None:
        return parts(sent)
    received = torch.empty_like(sent)
    torch.distributed.all_to_all_single(received, sent, group=_named(group))
    return parts(received)


def collective(
    input: torch.Tensor, stats: torch.Tensor | None, fp32_acc: bool, group: str | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The sum of every rank's input or, with `stats`, the slices of both that the ranks hold for this one."""
    if stats is not None:
        return _all_to_all(input, stats, group)
    total = input.to(torch.float32 if fp32_acc else input.dtype, memory_format=torch.contiguous_format, copy=True)
    sum_in_place(total, group)
    return total.to(input.dtype), None
