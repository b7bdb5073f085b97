from functools import partial

from fi_core import ops
from fi_core.examples import Bound, Example, Inputs


def _silu_and_mul(make: Inputs) -> Bound:
    return partial(ops.silu_and_mul, make.normal(7, 2 * 14336))


EXAMPLES: dict[str, Example] = {"SiLU gate": _silu_and_mul}
