"""Example calls of this package's operators, for `fi-core check` and `fi-core build`."""

from fi_core.examples import Example

EXAMPLES: dict[str, Example] = {}
