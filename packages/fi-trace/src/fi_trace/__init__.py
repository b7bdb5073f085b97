"""Describes, records, replays and swaps kernel calls, in the FlashInfer-Trace format."""

import fi_core  # noqa: F401  # first, because tracing that the environment asks for imports this package from there

# isort: split
from fi_trace._version import __version__
from fi_trace.apply import applied, disable_apply, enable_apply, is_enabled, stats
from fi_trace.binding import installed_kernel
from fi_trace.direct import fi_trace
from fi_trace.dumping import dump
from fi_trace.recording import record
from fi_trace.solution import Solution
from fi_trace.template import Const, OnesBetween, Scalar, Tensor, TraceTemplate, Var

__all__ = [
    "Const",
    "OnesBetween",
    "Scalar",
    "Solution",
    "Tensor",
    "TraceTemplate",
    "Var",
    "__version__",
    "applied",
    "disable_apply",
    "dump",
    "enable_apply",
    "fi_trace",
    "installed_kernel",
    "is_enabled",
    "record",
    "stats",
]
