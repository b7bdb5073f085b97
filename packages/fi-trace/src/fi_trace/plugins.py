"""Finds the templates of the installed operators.

Each entry point of the group `fi_trace.templates` is a module whose dict `TEMPLATES` maps an operator's name to its
template or dispatch callable, or to None for an index helper.
"""

import functools
import importlib.metadata
import warnings

from fi_trace.template import Dispatch, TraceTemplate

GROUP = "fi_trace.templates"


@functools.cache
def templates() -> dict[str, TraceTemplate | Dispatch | None]:
    """Loading them also imports their operators."""
    found: dict[str, TraceTemplate | Dispatch | None] = {}
    # By name, since fi-suite and a package installed beside it both list theirs.
    for name, entry in {entry.name: entry for entry in importlib.metadata.entry_points(group=GROUP)}.items():
        try:
            found |= entry.load().TEMPLATES
        except Exception as error:
            warnings.warn(f"fi-trace cannot load the plug-in {name} ({entry.value}): {error!r}", stacklevel=1)
    return found
