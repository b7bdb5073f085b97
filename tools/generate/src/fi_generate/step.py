"""Turns a step's chunks into device tensors, with one copy from the host."""

import math
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .scheduler import GREEDY, Chunk, Limits

Values = Sequence[float] | NDArray[Any]


class Rows(NamedTuple):
    """The tokens of one pass through the model, and where in the cache their keys and values go."""

    tokens: Tensor
    positions: Tensor
    batch_indices: Tensor
    page_ids: Tensor
    kv_indptr: Tensor


class Step(NamedTuple):
    """The tensors of one pass of the model, on its device."""

    # One entry for each token.
    tokens: Tensor
    positions: Tensor
    batch_indices: Tensor
    # Where each request's tokens and pages lie.
    q_indptr: Tensor
    kv_indptr: Tensor
    page_ids: Tensor
    last_page_len: Tensor
    # How each request samples.
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    seed: Tensor
    offset: Tensor

    @property
    def is_decode(self) -> bool:
        return len(self.tokens) == len(self.last_page_len)

    @property
    def rows(self) -> Rows:
        return Rows(self.tokens, self.positions, self.batch_indices, self.page_ids, self.kv_indptr)


_DTYPES = dict.fromkeys(Step._fields, torch.int32)
_DTYPES.update(temperature=torch.float32, top_p=torch.float32, seed=torch.int64, offset=torch.int64)


class Staging:
    """Named tensors at fixed addresses, as CUDA graphs need, in one block of memory with a twin on the host."""

    def __init__(self, layout: dict[str, tuple[torch.dtype, tuple[int, ...]]], device: torch.device) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in layout.values()]
        *starts, total = accumulate((-(-size // 16) * 16 for size in sizes), initial=0)  # 16-byte aligned

        def fields(block: Tensor) -> dict[str, Tensor]:
            parts = zip(layout.items(), starts, sizes, strict=True)
            return {name: block[at : at + size].view(dtype).view(shape) for (name, (dtype, shape)), at, size in parts}

        self._host_block = torch.zeros(total, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device_block = torch.zeros(total, dtype=torch.uint8, device=device)
        self.host = {name: field.numpy() for name, field in fields(self._host_block).items()}
        self.device = fields(self._device_block)

    def upload(self, values: Mapping[str, Values]) -> None:
        """Put `values` at the start of their fields, and copy the whole block.

        The copy does not block: wait for the device before the next change to `host`.
        """
        for name, value in values.items():
            self.host[name][: len(value)] = value
        self._device_block.copy_(self._host_block, non_blocking=True)


class StepBuffer:
    """Holds every field of a `Step`."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._limits = limits
        capacity = self._lengths(limits.chunk, limits.max_batch)
        self._staging = Staging({name: (dtype, (capacity[name],)) for name, dtype in _DTYPES.items()}, device)

    def view(self, tokens: int, requests: int) -> Step:
        fields = self._staging.device
        return Step(**{name: fields[name][:length] for name, length in self._lengths(tokens, requests).items()})

    def upload(self, chunks: Sequence[Chunk], padding: int = 0) -> None:
        """Describe `chunks`, then `padding` one-token requests that own no page and so leave the cache alone.

        The copy does not block: wait for the step's result before the next upload.
        """
        tokens, page_ids, page_size = [], array("i"), self._limits.page_size
        kv_indptr, lengths, stops, sampling = [0], [], [], []
        for request, start, stop in chunks:
            tokens += request.tokens[start:stop]
            page_ids += request.pages[: self._limits.pages_for(stop)]
            kv_indptr.append(len(page_ids))
            lengths.append(stop - start)
            stops.append(stop)
            sampling.append(request.sampling)
        sampling += [GREEDY] * padding
        # The GPU waits for this function, so what there is for each token comes from numpy.
        counts, ends = np.array([lengths + [1] * padding, stops + [1] * padding], np.int32)
        q_ends, indices = counts.cumsum(), np.arange(len(counts))
        is_real = indices < len(chunks)
        values: dict[str, Values] = {
            "tokens": tokens + [0] * padding,
            "positions": np.arange(len(tokens) + padding) + (ends - q_ends).repeat(counts),
            "batch_indices": np.where(is_real, indices, -1).repeat(counts),
            "q_indptr": np.concatenate([[0], q_ends]),
            "kv_indptr": kv_indptr + [len(page_ids)] * padding,
            "page_ids": page_ids,
            "last_page_len": ((ends - 1) % page_size + 1) * is_real,
            "temperature": [row.temperature for row in sampling],
            "top_k": [min(row.top_k or 0, 2**31 - 1) for row in sampling],
            "top_p": [row.top_p for row in sampling],
            "seed": [row.seed for row in sampling],
            "offset": ends,
        }
        self._staging.upload(values)

    def _lengths(self, tokens: int, requests: int) -> dict[str, int]:
        return {
            **dict.fromkeys(Step._fields, requests),
            **dict.fromkeys(["tokens", "positions", "batch_indices"], tokens),
            **dict.fromkeys(["q_indptr", "kv_indptr"], requests + 1),
            "page_ids": self._limits.pages,
        }
