"""Recognises an operator call like an earlier one, for about a microsecond."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from fi_core import Call, Operator

# torch.compile's test that tensors have the dtypes, sizes and strides of earlier ones. In Python it takes 4 times as
# long. It keeps no tensor alive.
_TensorGuards = torch._C._dynamo.guards.TensorGuards
_MOST_KEYS, _MOST_PER_KEY = 4096, 8


class _Likeness(NamedTuple):
    pick_settings: Callable[[Sequence[Any]], Any]
    settings: Any
    pick_tensors: Callable[[Sequence[Any]], Any]
    tensors_match: Callable[..., bool]


def _picker(places: list[int]) -> Callable[[Sequence[Any]], Any]:
    """Always gives a tuple, which `itemgetter` does only for two places or more."""
    return itemgetter(*places) if len(places) > 1 else lambda values: tuple(values[place] for place in places)


class Seen:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[_Likeness]] = {}

    def add(self, call: Call, free: set[str]) -> None:
        """Calls may differ from this one in the numbers named in `free`, and in their tensors' values."""
        names, values = list(call.arguments), tuple(call.arguments.values())
        tensors = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
        settings = [i for i, name in enumerate(names) if i not in tensors and name not in free]
        pick_settings, pick_tensors = _picker(settings), _picker(tensors)
        guards = _TensorGuards(*pick_tensors(values), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        if len(self._by_key) >= _MOST_KEYS:
            self._by_key.clear()
        key, likeness = (
            (call.operator, values[0].shape),
            _Likeness(pick_settings, pick_settings(values), pick_tensors, guards.check),
        )
        self._by_key[key] = [likeness, *self._by_key.get(key, ())][:_MOST_PER_KEY]

    def has(self, operator: Operator, values: Sequence[Any]) -> bool:
        for pick_settings, settings, pick_tensors, tensors_match in self._by_key.get((operator, values[0].shape), ()):
            if pick_settings(values) == settings and tensors_match(*pick_tensors(values)):
                return True
        return False
