"""Example calls of this package's operators, for `fi-core check` and `fi-core build`."""

from fi_core.examples import Example
from fi_moe.adapters import examples as adapters
from fi_moe.experts import examples as experts

EXAMPLES: dict[str, Example] = {**experts.EXAMPLES, **adapters.EXAMPLES}
