"""Packing is an index helper, and has no template. Only fi-trace loads this."""

TEMPLATES = {"packbits": None, "pack_segments": None}
