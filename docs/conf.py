"""The configuration of Sphinx. `scripts/docs` builds the site."""

import re
from pathlib import Path

from skl_torch_logreg import __version__

project = "skl-torch-logreg"
release = __version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
default_role = "code"
smartquotes = False  # readers copy quoted parameter values
templates_path = [str(Path(__file__).with_name("templates"))]

# The source directory is the repository's root, so the site resolves links as the repository does.
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/generated/*"]
exclude_patterns = [".*", "build", "tests"]
myst_heading_anchors = 3
# macOS and Windows ignore the case of file names.
autosummary_filename_map = {"skl_torch_logreg.metrics.Concordance": "concordance_result"}

# The docstrings give the types, with their shapes.
autodoc_typehints = "none"
# Each class's template lists the members, on the class's own page.
numpydoc_show_class_members = False

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False


def append_navigation(app, document_name, source):
    """The site's navigation lists the pages of the table that ends the README."""
    if document_name == root_doc:
        links = re.findall(r"\[([^]]+)\]\((\S+\.md)\)", source[0].split("## Docs")[1])
        entries = "".join(f"{title} <{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n\n{entries}```\n"


def setup(app):
    app.connect("source-read", append_navigation)
