"""Example calls of the norms, activations, sampling and top-k."""

from fi_core.ops.activation import examples as activation
from fi_core.ops.filters import examples as filters
from fi_core.ops.norm import examples as norm
from fi_core.ops.sampling import examples as sampling
from fi_core.ops.selection import examples as selection
from fi_core.ops.speculative import examples as speculative

EXAMPLES = {
    title: example
    for family in (norm, activation, sampling, filters, speculative, selection)
    for title, example in family.EXAMPLES.items()
}
