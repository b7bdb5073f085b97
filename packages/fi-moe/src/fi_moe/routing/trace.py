"""Only fi-trace loads this."""

TEMPLATES: dict[str, None] = {}
