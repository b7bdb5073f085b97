import functools

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.sizes import ceil_div

_KERNELS = "fi_attention.bits.kernels.pack"
_BYTES = 512
_LONGEST_VIEW = 2**31 - 1


@functools.cache
def _choose(arch: int, index_dtype: torch.dtype | None, little: bool) -> tuple[Spec, Spec]:
    data = view(torch.uint8, None, aligned=False)
    offsets = None if index_dtype is None else view(index_dtype, None, aligned=False)
    place = Spec(
        f"{_KERNELS}:place_segments",
        arch,
        dict(indptr=offsets, byte_indptr=offsets, size="int64", room="int64", errors="int64"),
        constants=dict(SEGMENTS=256),
    )
    pack = Spec(
        f"{_KERNELS}:pack",
        arch,
        dict(x=data, indptr=offsets, byte_indptr=offsets, out=data, size="int64", room="int64", steps="int32"),
        constants=dict(LITTLE=little, BYTES=_BYTES),
    )
    return place, pack


def _pack(gpu: Gpu, spec: Spec, x: Tensor, indptr: Tensor | None, byte_indptr: Tensor | None, out: Tensor) -> None:
    size, room = x.numel(), out.numel()
    steps = 0 if indptr is None else (indptr.numel() - 1).bit_length()  # of the search for a byte's segment
    if max(size, room) > _LONGEST_VIEW:  # a view's sizes have 32 bits, so the kernel reads only `size` and `room`
        x, out = x[:_LONGEST_VIEW], out[:_LONGEST_VIEW]
    gpu.launch(spec, (ceil_div(room, _BYTES), 1, 1), x.view(torch.uint8), indptr, byte_indptr, out, size, room, steps)


def packbits(gpu: Gpu, x: Tensor, little: bool, out: Tensor) -> None:
    _pack(gpu, _choose(gpu.card.arch, None, little)[1], x, None, None, out)


def pack_segments(gpu: Gpu, x: Tensor, indptr: Tensor, little: bool, out: Tensor, byte_indptr: Tensor) -> None:
    place, pack = _choose(gpu.card.arch, indptr.dtype, little)
    gpu.launch(place, (1, 1, 1), indptr, byte_indptr, x.numel(), out.numel(), gpu.error_record("pack_segments"))
    _pack(gpu, pack, x, indptr, byte_indptr, out)
