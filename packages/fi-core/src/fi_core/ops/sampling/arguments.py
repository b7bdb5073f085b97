"""The settings and seeds that every sampler takes, those of other packages included."""

from typing import TypeVar

import torch

from fi_core.checks import FLOATS, INDICES, check_tensor

_Number = TypeVar("_Number", int, float)
Seeds = tuple[int, torch.Tensor | None, int, torch.Tensor | None]  # an operator's seed, seeds, offset and offsets


def number_or_tensor(
    name: str, value: _Number | torch.Tensor, dtypes: tuple[torch.dtype, ...], draws: int, rows: int
) -> tuple[_Number, torch.Tensor | None]:
    """An operator takes each setting twice: as a number, and as a 1-D tensor that overrides it."""
    if isinstance(value, int) or (isinstance(value, float) and dtypes[0].is_floating_point):
        return value, None
    if not isinstance(value, torch.Tensor):
        number = "a float" if dtypes[0].is_floating_point else "an int"
        raise TypeError(f"{name} is a {type(value).__name__}, but must be {number} or a tensor")
    shape = check_tensor(name, value, dtypes, 0, 1)
    if not shape:
        return 0, value[None]
    if shape[0] != draws and shape[0] != rows and shape[0] != 1:
        lengths = f"{draws}" if rows == draws else f"{draws} (one for each index), {rows} (one for each row)"
        raise ValueError(f"{name} has {shape[0]} values, but needs {lengths} or 1")
    return 0, value


def check_scores(name: str, scores: torch.Tensor) -> torch.Size:
    """Require logits or probabilities, with a row for each request. Returns their shape."""
    shape = check_tensor(name, scores, FLOATS, 2)
    if shape[1] == 0:
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs at least one column")
    return shape


def check_top_k(top_k: int | torch.Tensor, vocabulary: int, draws: int, rows: int) -> tuple[int, torch.Tensor | None]:
    """The number comes back between 0 and `vocabulary`, both of which keep all."""
    number, tensor = number_or_tensor("top_k", top_k, INDICES, draws, rows)
    return 0 if number < 0 else vocabulary if number > vocabulary else number, tensor


def check_fraction(name: str, value: float | torch.Tensor, draws: int, rows: int) -> tuple[float, torch.Tensor | None]:
    setting = number_or_tensor(name, value, FLOATS, draws, rows)
    if not 0 <= setting[0] <= 1:
        raise ValueError(f"{name} is {value}, but must be from 0 to 1")
    return setting


def check_seeds(
    logits: torch.Tensor,
    draws: int,
    generator: torch.Generator | None,
    seed: int | torch.Tensor | None,
    offset: int | torch.Tensor | None,
) -> Seeds:
    """Without `seed`, each draw gets a new one from `generator`."""
    offsets = _random_input("offset", 0 if offset is None else offset, draws)
    return *_random_input("seed", _new_seeds(logits, draws, generator) if seed is None else seed, draws), *offsets


def _random_input(name: str, value: int | torch.Tensor, draws: int) -> tuple[int, torch.Tensor | None]:
    number, tensor = number_or_tensor(name, value, INDICES, draws, draws)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{name} is {number}, but must fit in 64 bits")
    return number - 2**64 if number >= 2**63 else number, tensor


def _new_seeds(logits: torch.Tensor, draws: int, generator: torch.Generator | None) -> torch.Tensor:
    """Drawn on the device, where torch advances the generator at each replay of a graph."""
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator is a {type(generator).__name__}, but must be a torch.Generator or None")
    if generator is not None and logits.device.type not in (generator.device.type, "meta"):
        raise ValueError(f"generator is on {generator.device}, but must be on {logits.device} with the scores")
    return torch.randint(2**62, (draws,), device=logits.device, generator=generator)
