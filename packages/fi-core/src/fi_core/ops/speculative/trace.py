TEMPLATES: dict[str, object] = {}
