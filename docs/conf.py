"""The settings of the docs' site, which `make docs` builds with Sphinx."""

from importlib.metadata import version as installed_version

project = "fitlight"
release = installed_version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"
highlight_language = "text"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
python_maximum_signature_line_length = 72
