"""What a launcher may know about a GPU. A named profile stands in for the card when there is none."""

from typing import NamedTuple

import torch


class Card(NamedTuple):
    """What a launcher knows of a GPU. `CARDS` names the common ones."""

    arch: int  # compute capability: 90 is Hopper
    sm_count: int
    shared_bytes: int  # the most that one block can have


CARDS = {
    "a100": Card(80, 108, 166_912),
    "a10": Card(86, 72, 101_376),
    "l40s": Card(89, 142, 101_376),
    "rtx4090": Card(89, 128, 101_376),
    "h100": Card(90, 132, 232_448),
    "h100-pcie": Card(90, 114, 232_448),
    "h200": Card(90, 132, 232_448),
    "b200": Card(100, 148, 232_448),
    "rtx5090": Card(120, 170, 101_376),
}


def card_of(device: torch.device | str | int) -> Card:
    """Describe a CUDA device of this machine."""
    found = torch.cuda.get_device_properties(device)
    if found.major < 8:
        raise RuntimeError(f"{found.name} has compute capability {found.major}.{found.minor}; kernels need 8.0 or more")
    shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(10 * found.major + found.minor, found.multi_processor_count, shared_bytes)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, when no tensor may be read. Never starts CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
