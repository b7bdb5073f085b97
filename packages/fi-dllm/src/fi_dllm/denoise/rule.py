"""Which of a block's candidates one step accepts."""

from dataclasses import dataclass
from numbers import Real
from typing import Self

from fi_core.checks import check_integer


def _real(name: str, value: float) -> float:
    if not isinstance(value, float | Real):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a float")
    return value


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Made by `threshold`, `count` or `entropy_budget`. Of two positions that tie, the earlier comes first.

    Every rule accepts at least one masked position, so a block is done after as many steps as it has masks, or fewer.
    """

    at_least: int = 1
    above: float | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        check_integer("the count to accept", self.at_least, 1, 2**31 - 1)
        for name, value, most in ("threshold", self.above, 1), ("budget", self.budget, float("inf")):
            if value is not None and not 0 <= _real(name, value) <= most:
                raise ValueError(f"{name} is {value}, but must be from 0 to {most}")
        if self.above is not None and self.budget is not None:
            raise ValueError(f"a rule has the threshold {self.above} and the budget {self.budget}, but may have one")

    @classmethod
    def threshold(cls, threshold: float, at_least: int = 1) -> Self:
        """Every candidate whose confidence is strictly above `threshold`, and the `at_least` most confident."""
        return cls(at_least=at_least, above=_real("threshold", threshold))

    @classmethod
    def count(cls, count: int) -> Self:
        """The `count` most confident candidates."""
        return cls(at_least=count)

    @classmethod
    def entropy_budget(cls, budget: float, at_least: int = 1) -> Self:
        """Lowest entropy first: as many as sum to `budget` nats or less, and no fewer than `at_least`."""
        return cls(at_least=at_least, budget=_real("budget", budget))
