"""Templates of the collectives. Only fi-trace loads this.

A definition has the number of ranks in its name but no process group, so that it runs and replays on one process.
"""

from typing import Any

import torch

from fi_core.comm.operator import collective
from fi_trace import Const, Tensor, TraceTemplate, Var

_RANKS = Const("The ranks that take part.", "ws")
_ROWS = ["batch_size", "hidden_size"]
_ALL_REDUCE = TraceTemplate(
    "comm",
    {"batch_size": Var("Tokens."), "hidden_size": Const("The width of a row.", "h"), "world_size": _RANKS},
    {"input": Tensor(_ROWS, description="This rank's term.")},
    {"output": Tensor(_ROWS, param="out", dtype_from="input", description="The sum of all ranks' terms.")},
    name_prefix="all_reduce",
    defaults={"fp32_acc": False},
    fixed={"group": None},
    description="A sum over ranks. The reference runs on one process, as if the other ranks gave zeros.",
)


def _all_to_all(rank: int) -> TraceTemplate:
    outer = ["batch_size", *(f"axis{index}" for index in range(1, rank - 2))][: rank - 2]
    values, stats = ([*outer, "world_size", width] for width in ("head_dim", "stats_dim"))
    return TraceTemplate(
        "comm",
        {
            **dict.fromkeys(outer, Var("Tokens or heads.")),
            "head_dim": Const("The width of a result.", "d"),
            "stats_dim": Const("The numbers that go with a result.", "s"),
            "world_size": _RANKS,
        },
        {
            "partial_o": Tensor(values, param="input", description="A slice of results for each rank."),
            "softmax_stats": Tensor(stats, param="stats", dtype="float32", description="Their statistics."),
        },
        {
            "received_o": Tensor(values, param="out", dtype_from="partial_o", description="A slice from each rank."),
            "received_stats": Tensor(stats, param="stats_out", dtype="float32", description="Their statistics."),
        },
        name_prefix="decode_cp_a2a_alltoall",
        name_suffixes=[] if rank == 3 else [f"{rank}d"],
        fixed={"group": None, "fp32_acc": False},
        description="An exchange between ranks. The reference runs on one process, which gets back what it sent.",
    )


def _collective(input: torch.Tensor, stats: torch.Tensor | None, **_: Any) -> TraceTemplate:
    return _ALL_REDUCE if stats is None else _all_to_all(input.ndim)


TEMPLATES = {collective.name: _collective}
