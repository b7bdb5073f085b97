"""Templates of the quantisers. Only fi-trace loads this."""

TEMPLATES: dict[str, None] = {}
