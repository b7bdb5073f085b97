"""The runtime that every fi-* package stands on: operators, the kernel cache and builds with no GPU."""

from fi_core._version import __version__
from fi_core.api import flashinfer_api, observe_as_the_environment_asks, public
from fi_core.cards import CARDS, Card, card_of
from fi_core.device_errors import check_errors
from fi_core.gpu import Gpu, dry_run, record_specs
from fi_core.jit.builder import KernelUnavailableError, build
from fi_core.jit.spec import Spec, view
from fi_core.observers import Call, observe, unobserved
from fi_core.operator import OPERATORS, Operator
from fi_core.suite import warn_of_mixed_versions

__all__ = [
    "CARDS",
    "OPERATORS",
    "Call",
    "Card",
    "Gpu",
    "KernelUnavailableError",
    "Operator",
    "Spec",
    "__version__",
    "build",
    "card_of",
    "check_errors",
    "dry_run",
    "flashinfer_api",
    "observe",
    "public",
    "record_specs",
    "unobserved",
    "view",
]

warn_of_mixed_versions()
observe_as_the_environment_asks()
