"""Which processes take part in a collective."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fi_core.checks import check_integer


@dataclass(frozen=True)
class AllReduceFusionWorkspace:
    """Names a process group. It holds no memory, so it serves every shape and dtype."""

    world_size: int
    rank: int
    group_name: str | None  # None for a process that is alone
    backend = "torch.distributed"

    def is_buffer_size_sufficient(
        self, tp_size: int, num_tokens: int, hidden_dim: int, dtype: torch.dtype, use_oneshot: object = None
    ) -> bool:
        """True for any input of `tp_size` ranks, if the workspace has that many."""
        return tp_size == self.world_size

    def destroy(self) -> None:
        """There is nothing to free: the process group belongs to the caller."""


def create_allreduce_fusion_workspace(
    backend: str = "auto",
    world_size: int | None = None,
    rank: int | None = None,
    max_token_num: int | None = None,
    hidden_dim: int | None = None,
    dtype: torch.dtype | None = None,
    gpus_per_node: int | None = None,
    comm_backend: object = None,
    force_oneshot_support: bool = False,
    group: "dist.ProcessGroup | None" = None,
    **mnnvl_options: Any,
) -> AllReduceFusionWorkspace:
    """Return the workspace of `group`, by default all processes. It sends nothing.

    `world_size` and `rank`, if given, must be the group's. `world_size=1` with no `group` needs no torch.distributed.
    The other named arguments are hints.
    """
    if given := [name for name, value in mnnvl_options.items() if value is not None]:
        raise NotImplementedError(f"{given[0]} was given, but the options of backend='mnnvl-cutedsl' are not offered")
    return AllReduceFusionWorkspace(*find_group(group, "world_size", world_size, "rank", rank))


def find_group(
    group: "dist.ProcessGroup | None", size_name: str, size: int | None, rank_name: str, rank: int | None
) -> tuple[int, int, str | None]:
    """Return the group's size, this process's rank in it and its name, having checked what the caller says of them."""
    if size is not None:
        check_integer(size_name, size, 1)
    if group is None and size == 1:
        found: tuple[int, int, str | None] = 1, 0, None
    elif not (dist.is_available() and dist.is_initialized()):
        raise ValueError(f"{size_name} is {size}, but must be 1 until torch.distributed.init_process_group is called")
    else:
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):  # torch gives a number to the ranks that a group leaves out
            raise TypeError(f"group is a {type(group).__name__}, but must be a ProcessGroup that has this process")
        found = group.size(), group.rank(), group.group_name
    if size is not None and size != found[0]:
        raise ValueError(f"{size_name} is {size}, but the group has {found[0]} ranks; pass the right one as group")
    if rank is not None and rank != found[1]:
        raise ValueError(f"{rank_name} is {rank}, but this process is rank {found[1]} of the group")
    return found
