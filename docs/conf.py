"""Sphinx's settings. `make docs` builds the manual into build/docs."""

project = "surefoot"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.mermaid"]
html_theme = "furo"
html_title = "surefoot"
html_show_copyright = False
highlight_language = "none"
default_role = "code"  # Docstrings mark code as Markdown does.
autodoc_member_order = "bysource"
myst_heading_anchors = 3
myst_fence_as_directive = ["mermaid"]
