"""Masks beyond the causal one and the window."""

from typing import NamedTuple

import torch

from fi_attention.gqa.kernels.work import MAX_POSITION
from fi_core.checks import INDICES, check_integer, check_shape, check_tensor


class Mask(NamedTuple):
    """Make one with `packed`, `tree` or `blocks`. Like a `Batch`, it holds its tensors by reference."""

    block: int | None = None
    q_offsets: torch.Tensor | None = None
    kv_offsets: torch.Tensor | None = None
    bits: torch.Tensor | None = None
    indptr: torch.Tensor | None = None

    @staticmethod
    def packed(bits: torch.Tensor, indptr: torch.Tensor | None = None) -> "Mask":
        """Query `i` of a request with `n` keys sees key `j` if bit `i * n + j` is set, lowest bit first.

        Request `b` starts at `bits[indptr[b]]`. A single request needs no `indptr`.
        """
        check_tensor("bits", bits, (torch.uint8,), 1)
        return Mask(bits=bits, indptr=indptr)

    @staticmethod
    def tree(bits: torch.Tensor) -> "Mask":
        """For drafts: bit `j` of `bits[row]` lets that row of `q` see its request's `j`-th draft token.

        A request with `n` queries has its drafts in its last `n` keys. Every query sees the keys before them.
        """
        check_tensor("bits", bits, (torch.uint8,), 2)
        return Mask(bits=bits)

    @staticmethod
    def blocks(size: int, q_offsets: torch.Tensor | None = None, kv_offsets: torch.Tensor | None = None) -> "Mask":
        """For block diffusion: a query sees its own block of `size` positions, and every earlier one.

        The offsets are the positions of each request's first query and key. By default keys start at 0, and queries
        end where the keys do.
        """
        return Mask(check_integer("size", size, 1, MAX_POSITION), q_offsets, kv_offsets)


def check_mask(mask: Mask, requests: int, tokens: int, causal: bool) -> None:
    if not isinstance(mask, Mask):
        raise TypeError(f"mask is a {type(mask).__name__}, but must be a Mask or None")
    if causal and mask.block is not None:
        raise ValueError("causal is set, but a mask of blocks takes the causal rule's place")
    for name, table, entries in (
        ("q_offsets", mask.q_offsets, requests),
        ("kv_offsets", mask.kv_offsets, requests),
        ("the mask's indptr", mask.indptr, requests + 1),
    ):
        if table is not None:
            check_shape(name, table, INDICES, (entries,))
    if mask.bits is None:
        return
    if mask.bits.shape[-1] > 1 and mask.bits.stride(-1) != 1:
        raise ValueError(f"the mask's bits have strides {mask.bits.stride()}, but the last must be 1")
    if mask.bits.ndim == 2 and len(mask.bits) != tokens:
        raise ValueError(f"the mask's bits have {len(mask.bits)} rows, but need one for each of {tokens} queries")
    if mask.bits.ndim == 1 and mask.indptr is None and requests > 1:
        raise ValueError(f"the mask has no indptr, but needs one to say where each of {requests} requests starts")
