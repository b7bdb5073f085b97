"""The exchange of partial attention results between ranks that each hold some of the keys."""

import torch
from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, check_integer, check_or_allocate, check_shape, check_tensor
from fi_core.comm.operator import check_apart, check_devices, collective
from fi_core.comm.workspace import find_group


@public
def decode_cp_a2a_alltoall(
    partial_o: Tensor,
    softmax_stats: Tensor,
    workspace: object,
    cp_rank: int,
    cp_size: int,
    enable_pdl: bool | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    *,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """Send slice `p` of `partial_o [.., cp_size, D]` and of fp32 `softmax_stats [.., cp_size, S]` to rank `p`.

    Returns the pair received, in which slice `p` came from rank `p`. `group` is by default all processes, and
    `workspace` is a hint.
    """
    cp_size, cp_rank = check_integer("cp_size", cp_size, 1), check_integer("cp_rank", cp_rank, 0)
    shape = check_tensor("partial_o", partial_o, FLOATS)
    if len(shape) < 2 or shape[-2] != cp_size or shape[-1] % 2:
        raise ValueError(f"partial_o has shape {tuple(shape)}, but needs [.., {cp_size}, D] with an even D")
    found = check_tensor("softmax_stats", softmax_stats, (torch.float32,), len(shape))
    check_shape("softmax_stats", softmax_stats, (torch.float32,), (*shape[:-1], found[-1]))
    if out is not None and not (isinstance(out, (tuple, list)) and len(out) == 2):
        raise TypeError(f"out is a {type(out).__name__}, but must be a pair of tensors")
    o_out = check_or_allocate("out[0]", None if out is None else out[0], partial_o.dtype, shape, partial_o)
    stats_out = check_or_allocate("out[1]", None if out is None else out[1], torch.float32, found, softmax_stats)
    check_devices("partial_o", partial_o, **{"softmax_stats": softmax_stats, "out[0]": o_out, "out[1]": stats_out})
    check_apart("out[0]", o_out, "out[1]", stats_out)
    _, _, name = find_group(group, "cp_size", cp_size, "cp_rank", cp_rank)
    collective(partial_o, softmax_stats, o_out, stats_out, False, cp_size, name)
    return o_out, stats_out
