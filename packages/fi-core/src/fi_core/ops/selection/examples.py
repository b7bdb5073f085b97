from fi_core.examples import Example

EXAMPLES: dict[str, Example] = {}
