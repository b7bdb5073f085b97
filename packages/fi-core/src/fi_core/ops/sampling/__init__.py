"""Drawing tokens from logits."""

from typing import TypeVar

import torch

from fi_core.api import public
from fi_core.checks import FLOATS, INDICES, check_tensor
from fi_core.operator import Operator
from fi_core.ops.sampling import launch, reference

_sample = Operator("sample", reference=reference.sample, launcher=launch.sample, writes=["out"])
_Number = TypeVar("_Number", int, float)


@public
def top_k_top_p_sampling_from_logits(
    logits: torch.Tensor,
    top_k: int | torch.Tensor,
    top_p: float | torch.Tensor,
    indices: torch.Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | torch.Tensor | None = None,
    offset: int | torch.Tensor | None = None,
) -> torch.Tensor:
    """Draw a token from the softmax of each row of `logits`, or of each row that `indices` names, after two filters.

    Top-k keeps exactly `top_k` tokens, and the lower index wins a tie; 0 or less keeps all. Top-p keeps a token if the
    strictly likelier ones sum to less than `top_p`: of the top k's probability for "top_k_first", of the whole row's
    for "joint". NaN counts as `-inf`, and a row with nothing above that gives token 0.

    The same `seed` and `offset` give the same tokens. If either has a value for each draw, a draw does not depend on
    its place in the batch. Without `seed`, every call or graph replay takes new seeds from `generator`.
    """
    rows, vocabulary = check_tensor("logits", logits, FLOATS, 2)
    if vocabulary == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, but needs at least one column")
    if filter_apply_order not in ("top_k_first", "joint"):
        raise ValueError(f"filter_apply_order is {filter_apply_order!r}, but must be 'top_k_first' or 'joint'")
    draws = rows if indices is None else check_tensor("indices", indices, INDICES, 1)[0]
    k, k_values = _number_or_tensor("top_k", top_k, INDICES, draws, rows)
    p, p_values = _number_or_tensor("top_p", top_p, FLOATS, draws, rows)
    if not 0 <= p <= 1:
        raise ValueError(f"top_p is {p}, but must be from 0 to 1")
    offset, offsets = _random_input("offset", 0 if offset is None else offset, draws)
    seed, seeds = _random_input("seed", _new_seeds(logits, draws, generator) if seed is None else seed, draws)

    out = logits.new_empty(draws, dtype=torch.int32 if indices is None else indices.dtype)
    k, joint = min(k, vocabulary), filter_apply_order == "joint"
    _sample(logits, indices, k, k_values, p, p_values, joint, seed, seeds, offset, offsets, check_nan, out)
    return out


def _number_or_tensor(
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


def _random_input(name: str, value: int | torch.Tensor, draws: int) -> tuple[int, torch.Tensor | None]:
    number, tensor = _number_or_tensor(name, value, INDICES, draws, draws)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{name} is {number}, but must fit in 64 bits")
    return number - 2**64 if number >= 2**63 else number, tensor


def _new_seeds(logits: torch.Tensor, draws: int, generator: torch.Generator | None) -> torch.Tensor:
    """Drawn on the device, where torch advances the generator at each replay of a graph."""
    if generator is not None and logits.device.type not in (generator.device.type, "meta"):
        raise ValueError(f"generator is on {generator.device}, but must be on {logits.device} with logits")
    return torch.randint(2**62, (draws,), device=logits.device, generator=generator)
