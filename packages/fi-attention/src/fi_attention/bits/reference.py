import itertools

import torch
from torch import Tensor


def byte_offsets(indptr: Tensor, size: int) -> Tensor:
    starts, ends = indptr[:-1].long(), indptr[1:].long()
    if len(bad := ((starts < 0) | (ends < starts) | (ends > size)).nonzero()):
        b = int(bad[0])
        raise ValueError(f"indptr gives segment {b} the range {starts[b]}:{ends[b]}, which must lie in 0:{size}")
    return torch.cat([starts.new_zeros(1), ((ends - starts + 7) // 8).cumsum(0)]).to(indptr.dtype)


def pack_segments(x: Tensor, indptr: Tensor, little: bool, out: Tensor) -> tuple[Tensor, Tensor]:
    byte_indptr = byte_offsets(indptr, len(x))
    if byte_indptr[-1] > len(out):
        raise ValueError(f"out has {len(out)} bytes, but the segments need {int(byte_indptr[-1])}")
    bits = x.new_zeros(8 * len(out), dtype=torch.bool)
    for (start, end), byte in zip(itertools.pairwise(indptr.tolist()), byte_indptr.tolist(), strict=False):
        bits[8 * byte : 8 * byte + end - start] = x[start:end]
    worth = out.new_tensor([1 << (bit if little else 7 - bit) for bit in range(8)])
    return (bits.view(-1, 8) * worth).sum(1, dtype=torch.uint8), byte_indptr


def packbits(x: Tensor, little: bool, out: Tensor) -> Tensor:
    return pack_segments(x, torch.tensor([0, len(x)]), little, out)[0]
