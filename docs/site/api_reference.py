"""Fits autodoc and Breathe to this project, and links the names in the manual to the reference."""

import __future__

import functools
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.nodes import make_refnode

import shardwise

HEADERS = Path("include/shardwise")
_logger = logging.getLogger(__name__)


def page_of_header(header: Path) -> str:
    if header.suffix == ".hpp":
        return "docs/reference/c/cpp"
    return "docs/reference/c" if header.stem == "shardwise" else f"docs/reference/c/{header.stem}"


def _check_headers(app: Sphinx) -> None:
    for header in (app.srcdir / HEADERS).iterdir():
        if "@file" not in header.read_text():
            _logger.warning("%s has no @file comment, so Doxygen does not check it", header)
        if not (app.srcdir / f"{page_of_header(header)}.md").exists():
            _logger.warning("%s needs the page %s.md", header, page_of_header(header))


def _check_modules(app: Sphinx, env: BuildEnvironment) -> None:
    listed = env.domains.python_domain
    for module in listed.modules:
        for name in sys.modules[module].__all__:
            if f"{module}.{name}" not in listed.objects:
                _logger.warning("%s.%s is missing from docs/reference/python", module, name)


def _add_heading_for_structs(app: Sphinx, doctree: nodes.document) -> None:
    """Breathe has a heading for each other kind of declaration."""
    for each in doctree.findall(addnodes.desc):
        if (each["domain"], each["objtype"]) == ("c", "struct"):
            heading = nodes.rubric(text="Structs", classes=["breathe-sectiondef-title"])
            each.parent.insert(each.parent.index(each), heading)
            return


def _replace_extension_by_stubs(app: Sphinx) -> None:
    """Gives autodoc the stubs of the compiled module, in whose functions it finds no signatures."""
    path = Path(shardwise._core.__file__).with_name("_core.pyi")
    stubs = sys.modules["shardwise._stubs"] = types.ModuleType("shardwise._stubs")
    stubs.__package__ = "shardwise"
    text = path.read_text()
    exec(compile(text, path, "exec", __future__.annotations.compiler_flag), vars(stubs))
    # From this, autodoc takes the order of a class's members.
    ModuleAnalyzer.cache["module", stubs.__name__] = ModuleAnalyzer.for_string(text, stubs.__name__)
    for name in shardwise.__all__:
        if getattr(shardwise, name) is getattr(shardwise._core, name, None):
            setattr(shardwise, name, getattr(stubs, name))


def _hide_overloads(app: Sphinx) -> None:
    """Shows `shard` with one signature. Its overloads are only for type checkers."""
    analyzer = ModuleAnalyzer.for_module(shardwise.torch.shard.__module__)
    analyzer.analyze()
    analyzer.overloads.clear()


@functools.cache
def _targets(app: Sphinx) -> dict[str, tuple[str, str]]:
    """Returns the page and the anchor of each name that is unambiguous in any context."""
    targets = {f"{page}.md": (page, "") for page in app.env.found_docs if page.startswith("docs/")}
    for domain in ("c", "py"):
        for name, _, kind, page, anchor, _ in app.env.get_domain(domain).get_objects():
            if kind == "enumerator":
                name = name.rpartition(".")[2]
            if name != "shardwise":  # That is also the command.
                targets[name] = page, anchor
    return targets


def _link_names(app: Sphinx, doctree: nodes.document, page: str) -> None:
    """Links each piece of inline code that is a C name, a full Python name or a page's path."""
    takes_no_link = nodes.reference | nodes.title | addnodes.desc_signature
    for code in list(doctree.findall(nodes.literal)):
        name = code.astext().removesuffix("()")
        is_linked = code.next_node(nodes.reference) is not None
        if is_linked or any(isinstance(each, takes_no_link) for each in _ancestors(code)):
            continue
        if name in _targets(app):
            link = make_refnode(app.builder, page, *_targets(app)[name], code.deepcopy())
            code.parent.replace(code, link)
        elif re.fullmatch(r"docs/[\w-]+\.md", name):
            _logger.warning("there is no page %s", name, location=code)


def _ancestors(node: nodes.Node) -> Iterator[nodes.Node]:
    while (node := node.parent) is not None:
        yield node


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", _check_headers)
    app.connect("builder-inited", _replace_extension_by_stubs)
    app.connect("builder-inited", _hide_overloads)
    app.connect("doctree-read", _add_heading_for_structs)
    app.connect("env-check-consistency", _check_modules)
    app.connect("doctree-resolved", _link_names)
