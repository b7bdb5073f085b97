"""Norms, activations, sampling and top-k."""

from fi_core.ops import activation, filters, norm, sampling, selection, speculative
from fi_core.ops.activation import *  # noqa: F403
from fi_core.ops.filters import *  # noqa: F403
from fi_core.ops.norm import *  # noqa: F403
from fi_core.ops.sampling import *  # noqa: F403
from fi_core.ops.selection import *  # noqa: F403
from fi_core.ops.speculative import *  # noqa: F403

__all__ = [name for family in (activation, filters, norm, sampling, selection, speculative) for name in family.__all__]
