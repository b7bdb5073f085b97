"""Tensor parallelism: each rank holds some of every layer's heads and of its feed-forward width."""

import contextlib
import gc
import os
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from fi_core.comm import AllReduceFusionPattern, allreduce_fusion, create_allreduce_fusion_workspace

from .config import ModelConfig


def share_of(config: ModelConfig, ranks: int) -> ModelConfig:
    """Return the sizes that each of so many ranks holds. Where there are fewer KV heads, several ranks keep each."""
    for name, size in ("query heads", config.q_heads), ("feed-forward features", config.mlp_size):
        if size % ranks:
            raise ValueError(f"the model has {size} {name}, which {ranks} ranks cannot share equally")
    if config.kv_heads % ranks and ranks % config.kv_heads:
        raise ValueError(f"the model has {config.kv_heads} KV heads, which must divide {ranks} ranks or be a multiple")
    kv_heads = max(config.kv_heads // ranks, 1)
    return replace(config, q_heads=config.q_heads // ranks, kv_heads=kv_heads, mlp_size=config.mlp_size // ranks)


class Ranks:
    """The processes that hold one model between them: those of `group`, by default all."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self._group, self._workspace = group, create_allreduce_fusion_workspace(group=group)
        self.size, self.rank = self._workspace.world_size, self._workspace.rank

    def sum(self, x: Tensor) -> None:
        allreduce_fusion(x, self._workspace, AllReduceFusionPattern.kAllReduce, output=x)

    def sum_and_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
        """As `fused_add_rmsnorm`, of the sum of every rank's `x`."""
        allreduce_fusion(
            x, self._workspace, AllReduceFusionPattern.kARResidualRMSNorm,
            norm_out=x, residual_in=residual, residual_out=residual, rms_gamma=weight, rms_eps=eps,
        )  # fmt: skip

    def agree(self, tokens: Tensor) -> None:
        """Take the first rank's tokens. On unlike cards a last bit may differ, and the schedulers must never part."""
        dist.broadcast(tokens, group=self._group, group_src=0)


def torchrun_size() -> int | None:
    """How many processes torchrun started, or None if it did not start this one."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_available() and dist.is_torchelastic_launched() else None


def is_first_process() -> bool:
    return torchrun_size() is None or os.environ["RANK"] == "0"


@contextlib.contextmanager
def torchrun_ranks(device: str) -> Iterator[Ranks | None]:
    """Join torchrun's other processes, each on its own GPU if `device` is "cuda". Without torchrun, give None."""
    if torchrun_size() is None:
        yield None
        return
    if device == "cuda":
        local_ranks, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if local_ranks > gpus:
            raise ValueError(f"{local_ranks} ranks need a GPU each, but torch finds {gpus}; or pass --device cpu")
        gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(gpu)
        dist.init_process_group("nccl", device_id=gpu)
    else:
        dist.init_process_group("gloo")
    yield Ranks()
    # Not after an error, when this could wait for ranks that are stuck in a collective.
    gc.collect()  # NCCL does not shut down while a CUDA graph that uses it lives
    dist.destroy_process_group()
