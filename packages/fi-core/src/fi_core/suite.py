"""pip does not know of the packages inside fi-suite, so it lets any version be installed over one of them."""

import importlib.util
import runpy
import sys
import warnings
from pathlib import Path


def _version_in(package: Path) -> str:
    return str(runpy.run_path(str(package / "_version.py"))["__version__"])


def warn_of_mixed_versions() -> None:
    """Read no file, unless a package hides the suite's copy."""
    suites = (Path(entry) for entry in sys.path if str(entry).endswith("_fi_suite"))
    for copy in (package for suite in suites for package in suite.glob("fi_*")):
        spec = importlib.util.find_spec(copy.name)
        if spec is None or spec.origin is None or (used := Path(spec.origin).parent) == copy:
            continue
        if not (used / "_version.py").exists():  # a script of the user's with a package's name
            continue
        found, expected = _version_in(used), _version_in(copy)
        if found.split(".")[:2] != expected.split(".")[:2]:
            name = copy.name.replace("_", "-")
            message = (
                f"{name} {found} hides the {name} {expected} that the rest of fi-suite was made for. "
                "Uninstall one of them, or install both from one commit."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
