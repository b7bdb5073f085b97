from functools import partial

from fi_core import ops
from fi_core.examples import Bound, Example, Inputs


def _rmsnorm(make: Inputs) -> Bound:
    return partial(ops.rmsnorm, make.normal(7, 4096), make.normal(4096))


def _fused_add_rmsnorm(make: Inputs) -> Bound:
    return partial(ops.fused_add_rmsnorm, make.normal(7, 4096), make.normal(7, 4096), make.normal(4096))


EXAMPLES: dict[str, Example] = {"RMS norm": _rmsnorm, "add and RMS norm": _fused_add_rmsnorm}
