"""Sphinx configuration. Build with `sphinx-build -W docs build/docs`; it needs no network."""

import inspect

import fastpirl

project = "fastpirl"
release = fastpirl.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["_templates"]
html_theme = "furo"
default_role = "literal"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "groupwise"
napoleon_use_ivar = True
# Parameter types are prose, such as "path" or "(F,) or dict", so they are not cross-references.
napoleon_use_param = False
napoleon_use_rtype = False

# The reference has a page for each name in a public module's `__all__`.
autosummary_ignore_module_all = False
autosummary_imported_members = True
autosummary_context = {
    "submodules": [name for name in fastpirl.__all__ if inspect.ismodule(getattr(fastpirl, name))]
}
