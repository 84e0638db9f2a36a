"""Sphinx's settings. From the top of the repository: sphinx-build -W -c docs . build/site"""

project = "mrmtl_cvx"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]

# The source folder is the repository, so that the pages' relative links lead to the same files on the site.
include_patterns = ["index.rst", "CHANGELOG.md", "docs/**.md"]
myst_heading_anchors = 3

default_role = "code"  # `name` in a docstring means what it does in Markdown
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings say in words what is taken
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
# scikit-learn adds these to each estimator, and its own manual describes them.
autodoc_default_options = {"exclude-members": "get_metadata_routing, set_fit_request, set_score_request"}
napoleon_numpy_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]  # the default drops the last letter of `coef_`
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False


def _no_type(app, what, name, obj, options, lines):
    """Napoleon would take the words before a property's first colon for its type."""
    if what == "property" and lines:
        lines[0] = f": {lines[0]}"


def setup(app):
    app.connect("autodoc-process-docstring", _no_type, priority=0)
