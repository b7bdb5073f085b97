"""Chooses a cluster for the rows, and launches one of Hopper's kernels if it can serve the call."""

import functools
from typing import Any, Literal

import torch

from fi_core.gpu import Gpu
from fi_core.jit.spec import Argument, Spec, view
from fi_core.ops.resident.kernels.layout import GROUP
from fi_core.ops.resident.schedule import cluster_for
from fi_core.sizes import ceil_div


class RowKernel:
    """`arguments` gives each a scalar's type or a tensor's rank. The first holds the rows."""

    def __init__(self, name: str, **arguments: int | Literal["int32", "int64", "float32"]) -> None:
        self._name, self._arguments = f"fi_core.ops.resident.kernels.{name.lower()}:{name}", arguments
        self._tensors = [place for place, kind in enumerate(arguments.values()) if isinstance(kind, int)]
        self._mask = list(arguments).index("mask") if "mask" in arguments else None

    def try_launch(self, gpu: Gpu, clusters: int, *arguments: Any, **constants: int | str) -> bool:
        """Returns False, having done nothing, if the general kernel must run."""
        scores, mask = arguments[0], None if self._mask is None else arguments[self._mask]
        if gpu.card.arch != 90 or scores.stride(1) != 1 or (mask is not None and mask.stride(1) != 1):
            return False
        shape = cluster_for(gpu.card, clusters, ceil_div(scores.shape[1], GROUP), scores.itemsize, mask is not None)
        if shape is None:
            return False
        dtypes = [None if arguments[place] is None else arguments[place].dtype for place in self._tensors]
        return gpu.try_launch(self._spec(shape[0] > 1, *dtypes, **constants), (clusters, *shape), *arguments)

    def kinds(self, *dtypes: torch.dtype | None) -> dict[str, Argument]:
        """A spec's arguments, for tensors of these dtypes. Rows may start anywhere, so none counts on alignment."""
        kinds: dict[str, Argument] = {}
        remaining = iter(dtypes)
        for name, kind in self._arguments.items():
            if isinstance(kind, str):
                kinds[name] = kind
            else:
                dtype = next(remaining)
                kinds[name] = None if dtype is None else view(dtype, *[None] * kind, aligned=False)
        return kinds

    @functools.cache  # noqa: B019  # a kernel lives as long as the process
    def _spec(self, is_clustered: bool, *dtypes: torch.dtype, **constants: int | str) -> Spec:
        kinds = self.kinds(*dtypes)
        constants |= dict(itemsize=dtypes[0].itemsize, has_mask=bool(kinds.get("mask")), is_clustered=is_clustered)
        return Spec(self._name, 90, kinds, constants, compiler="cute")


SAMPLE = RowKernel(
    "Sample", logits=2, indices=1, mask=2, temperature="float32", temperatures=1, top_k="int64", top_ks=1,
    top_p="float32", top_ps=1, min_p="float32", min_ps=1, joint="int32", seed="int64", seeds=1, offset="int64",
    offsets=1, out=1, valid=1, logprobs=1, errors="int64",
)  # fmt: skip
FILTER = RowKernel(
    "Filter", scores=2, temperature="float32", temperatures=1, top_k="int64", top_ks=1, top_p="float32", top_ps=1, out=2
)
SELECT = RowKernel(
    "Select", scores=2, starts=1, lengths=1, offsets=1, page_table=2, table_rows=1, table_starts=1, values=2, indices=2,
    mapped=2, last_wins="int32", page_size="int32", k="int32", errors="int64",
)  # fmt: skip
