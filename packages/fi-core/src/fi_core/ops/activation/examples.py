from collections.abc import Callable
from functools import partial
from typing import Any

from fi_core import ops
from fi_core.examples import Example


def _gate(function: Callable[..., Any]) -> Example:
    return lambda make: partial(function, make.normal(7, 2 * 14336))


EXAMPLES: dict[str, Example] = {
    "SiLU gate": _gate(ops.silu_and_mul),
    "GELU gate": _gate(ops.gelu_and_mul),
    "tanh GELU gate": _gate(ops.gelu_tanh_and_mul),
    "SiLU gate to FP8 blocks": _gate(ops.gated_activation_fp8_blocks),
}
