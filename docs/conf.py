"""The site: these pages and the API reference. `hatch run docs` builds it."""

import sys
from pathlib import Path

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS))

project = "fi-suite"
extensions = ["myst_parser", "api_reference"]
api_sources = [str(folder) for folder in (*DOCS.parent.glob("packages/*/src"), DOCS.parent / "tools/generate/src")]

myst_heading_anchors = 4
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
add_module_names = False
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False
