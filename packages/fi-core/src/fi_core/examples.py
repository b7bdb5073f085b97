"""Example calls of the installed operators: what `fi-core check` runs and `fi-core build` compiles by default.

A package offers its own through the entry-point group `fi_core.examples`, as a module with a dict named `EXAMPLES`.
"""

import functools
import importlib.metadata
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from fi_core.cards import Card
from fi_core.device_errors import check_errors
from fi_core.gpu import dry_run, record_specs
from fi_core.jit.spec import Spec
from fi_core.observers import Call, observe
from fi_core.operator import OPERATORS
from fi_core.testing import error_ratio, widened_copy

GROUP = "fi_core.examples"


class Inputs:
    """Makes the same tensors every time, on any device."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self.device, dtype)

    def indices(self, values: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def permutation(self, count: int) -> torch.Tensor:
        return self.indices(torch.randperm(count, generator=self._generator, device="cpu").tolist())


# A public function with its arguments bound. Calling it must read no tensor on the host.
Bound = functools.partial[Any]
Example = Callable[[Inputs], Bound]


class Comparison(NamedTuple):
    operators: list[str]
    specs: list[Spec]  # none where the reference ran
    error_ratio: float  # the worst output's; up to 1 passes


def plugins() -> dict[str, importlib.metadata.EntryPoint]:
    """By name, since fi-suite and a package installed beside it both list theirs."""
    return {entry.name: entry for entry in sorted(importlib.metadata.entry_points(group=GROUP), key=lambda x: x.name)}


def installed() -> tuple[dict[str, Example], dict[str, Exception]]:
    """The examples by name, and the error of each plug-in that failed to load."""
    examples: dict[str, Example] = {}
    failures = {}
    for name, entry in plugins().items():
        try:
            examples |= {f"{name}: {title}": example for title, example in entry.load().EXAMPLES.items()}
        except Exception as error:
            failures[f"{name}: plug-in {entry.value}"] = error
    return examples, failures


def specs_of(example: Example, card: str | Card) -> list[Spec]:
    call = example(Inputs("meta"))
    with dry_run(card) as specs:
        call()
    return specs


def rounding_baseline(exact: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor | None:
    """A call that names a 16-bit dtype for its output gets a reference result that is already rounded.

    The error of rounding cannot be measured then, so assume the typical one: a quarter step of the coarsest such dtype.
    """
    if exact.dtype not in (torch.bfloat16, torch.float16):
        return None
    has_bf16 = any(isinstance(x, torch.Tensor) and x.dtype is torch.bfloat16 for x in arguments.values())
    return exact.float() * (1 + torch.finfo(torch.bfloat16 if has_bf16 else exact.dtype).eps / 4)


def compare(example: Example, device: torch.device | str) -> Comparison:
    """Run an example, and hold each operator's outputs against its reference in fp32 on the CPU."""
    operators: list[str] = []
    ratios: list[float] = []

    def compare_call(call: Call, proceed: Callable[[], None]) -> None:
        widened = {name: widened_copy(value, "cpu") for name, value in call.arguments.items()}
        expected = OPERATORS[call.operator.name].expected(widened)
        proceed()
        operators.append(call.operator.name)
        for name, exact in expected.items():
            ratios.append(error_ratio(call.arguments[name].cpu(), exact, rounding_baseline(exact, call.arguments)))

    call = example(Inputs(device))
    with record_specs() as specs, observe(compare_call):
        call()
    check_errors(wait=True)
    if not operators:
        raise ValueError("the example called no operator")
    return Comparison(operators, specs, max(ratios))
