import re

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

import advnoise

project = "advnoise"
release = advnoise.__version__
copyright = "2027, the advnoise authors"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
html_theme = "furo"
html_math_renderer = "mathml"
html_static_path, html_css_files = ["_static"], ["math.css"]
exclude_patterns = ["_build"]
myst_heading_anchors = 2
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True


def write_mathml(translator, node):
    """Browsers draw MathML with no script or network, and a broken formula fails the build."""
    for formula in node.astext().strip().split("\n\n"):
        mathml = tex2mathml(formula, as_block=isinstance(node, nodes.math_block))
        # As operators, the bars of a norm would stretch and stand apart.
        translator.body.append(re.sub(r"<mo[^>]*>([|‖])</mo>", r"<mtext>\1</mtext>", mathml))
    raise nodes.SkipNode


def setup(app):
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
