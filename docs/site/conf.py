"""Sphinx's settings. The source folder is the repository's root, so links work as on GitHub."""

import os
import sys
from pathlib import Path

import shardwise

sys.path.insert(0, str(Path(__file__).parent))

project = "Shardwise"
release = shardwise.__version__
extensions = [
    "breathe",
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    # These are in this folder.
    "api_reference",
    "navigation",
    "source_pages",
]

root_doc = "docs/index"
include_patterns = [
    "docs/**.md",
    "CHANGELOG.md",
    "README.md",
    "tests/*/README.md",
    "third_party/README.md",
]
exclude_patterns = [".*", "build*"]
myst_heading_anchors = 4
highlight_language = "none"
smartquotes_action = "De"  # Quotes stay straight, since they often enclose a Python string.

breathe_projects = {"shardwise": os.path.join(os.environ["SITE_DIR"], "xml")}
breathe_default_project = "shardwise"
breathe_domain_by_extension = {"h": "c", "hpp": "cpp"}
breathe_show_include = False
breathe_show_enumvalue_initializer = True

default_role = "py:obj"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autoclass_content = "both"
napoleon_numpy_docstring = False
napoleon_use_rtype = False
python_use_unqualified_type_names = True
c_maximum_signature_line_length = cpp_maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Shardwise {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_extra_path = ["index.html"]
html_copy_source = False
html_show_copyright = False
