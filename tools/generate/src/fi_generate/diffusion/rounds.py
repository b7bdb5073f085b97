"""What the device needs to run a round of steps on its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..scheduler import GREEDY, Limits, Request
from ..step import Staging
from .scheduler import Blocks


class Round(NamedTuple):
    """One row for each request. Steps change `canvas` and `start`."""

    canvas: Tensor  # the tokens and masks of every block that the round can reach
    origin: Tensor  # the position of the canvas's first token
    start: Tensor  # the position of the present block, before which all is in the cache
    end: Tensor  # the position after the request's last block
    batch_indices: Tensor  # for each token of a block
    page_table: Tensor
    temperature: Tensor
    seed: Tensor


class RoundBuffer:
    """Holds every field of a `Round`."""

    def __init__(self, limits: Limits, blocks: Blocks, steps: int, max_positions: int, device: torch.device) -> None:
        self._blocks, rows = blocks, limits.max_batch
        reach = steps // 2 + 1  # the first block may need only its commit; any other takes at least two steps
        layout = {
            "canvas": (torch.int32, (rows, reach * blocks.size)),
            **dict.fromkeys(["origin", "start", "end"], (torch.int32, (rows,))),
            "batch_indices": (torch.int32, (rows, blocks.size)),
            "page_table": (torch.int32, (rows, min(limits.pages, limits.pages_for(max_positions)))),
            "temperature": (torch.float32, (rows,)),
            "seed": (torch.int64, (rows,)),
        }
        self._staging = Staging(layout, device)

    def view(self, requests: int) -> Round:
        return Round(**{name: field[:requests] for name, field in self._staging.device.items()})

    def upload(self, requests: Sequence[Request], padding: int = 0) -> None:
        """Describe `requests`, then `padding` that have no keys and leave the cache alone."""
        host = self._staging.host
        host["canvas"][:] = self._blocks.mask_id
        host["batch_indices"][:] = -1
        for row, request in enumerate(requests):
            known = request.tokens[request.cached :] + request.draft
            host["canvas"][row, : len(known)] = known
            host["batch_indices"][row] = row
            host["page_table"][row, : len(request.pages)] = request.pages
        zeros = [0] * padding
        starts = [request.cached for request in requests] + zeros
        sampling = [request.sampling for request in requests] + [GREEDY] * padding
        values: dict[str, Sequence[float]] = {
            "origin": starts,
            "start": starts,
            "end": [self._blocks.round_up(request.max_length) for request in requests] + zeros,
            "temperature": [row.temperature for row in sampling],
            "seed": [row.seed for row in sampling],
        }
        self._staging.upload(values)
