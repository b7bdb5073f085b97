import functools

import torch
from torch import Tensor

from fi_core.checks import MAX_COUNT, check_size
from fi_core.gpu import Gpu
from fi_core.jit.spec import Spec, view
from fi_core.ops.resident.launch import SELECT
from fi_core.ops.selection.reference import descending_order
from fi_core.sizes import next_power_of_2

_KERNELS = "fi_core.ops.selection.kernels"
_SHORTEST_SORT, _LONGEST_SORT = 64, 4096
_REGISTERS = 128  # without a limit, some versions of ptxas aim at 64 and spill


@functools.cache
def _general_spec(arch: int, *dtypes: torch.dtype | None) -> Spec:
    arguments = SELECT.kinds(*dtypes)
    return Spec(f"{_KERNELS}.choose:choose", arch, arguments, dict(LANES=2048), dict(num_warps=16, maxnreg=_REGISTERS))


@functools.cache
def _sort_spec(arch: int, dtype: torch.dtype, index_dtype: torch.dtype, size: int) -> Spec:
    arguments = dict(
        values=view(dtype, None, None, aligned=False), indices=view(index_dtype, None, None, aligned=False)
    )
    threads = min(size // 2, 1024)
    constants = dict(BITS=size.bit_length() - 1, THREADS=threads)
    return Spec(f"{_KERNELS}.sort:sort_rows", arch, arguments, constants, dict(num_warps=threads // 32, maxnreg=64))


def _sort_in_torch(values: Tensor, indices: Tensor) -> None:
    order = descending_order(values)
    for tensor in (values, indices):
        tensor.detach().copy_(tensor.detach().gather(1, order))


def _sort(gpu: Gpu, values: Tensor, indices: Tensor) -> None:
    rows, k = values.shape
    if k > _LONGEST_SORT:
        return gpu.run_torch(_sort_in_torch, values, indices)
    spec = _sort_spec(gpu.card.arch, values.dtype, indices.dtype, max(next_power_of_2(k), _SHORTEST_SORT))
    gpu.launch(spec, (rows, 1, 1), values, indices)


def select(
    gpu: Gpu,
    scores: Tensor,
    starts: Tensor | None,
    lengths: Tensor | None,
    last_wins: bool,
    offsets: Tensor | None,
    page_table: Tensor | None,
    table_rows: Tensor | None,
    table_starts: Tensor | None,
    page_size: int,
    k: int,
    largest_first: bool,
    values: Tensor | None,
    indices: Tensor | None,
    mapped: Tensor | None,
) -> None:
    """`k` is the width of the outputs. `largest_first` needs `values` and `indices`, and leaves `mapped` out."""
    rows, width = scores.shape
    if not rows or not k:
        return
    tensors = scores, starts, lengths, offsets, page_table, table_rows, table_starts, values, indices, mapped
    arguments = *tensors, int(last_wins), page_size, k, gpu.error_record("select")
    if not SELECT.try_launch(gpu, rows, *arguments):
        if width > MAX_COUNT:  # spares the call
            check_size("input", width, "columns", MAX_COUNT)
        spec = _general_spec(gpu.card.arch, *[None if x is None else x.dtype for x in tensors])
        gpu.launch(spec, (rows, 1, 1), *arguments)
    if largest_first and values is not None and indices is not None:
        _sort(gpu, values, indices)
