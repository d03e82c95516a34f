"""Keeps the manual's links to source files and folders working in the site.

A link to a public header leads to its reference. Any other file becomes a page of highlighted code,
and a folder becomes a list of its files. MyST warns of a link to something that does not exist.
"""

from collections.abc import Iterator
from html import escape
from pathlib import Path

from api_reference import HEADERS, page_of_header
from docutils import nodes
from pygments.lexers import find_lexer_class_for_filename
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.transforms import SphinxTransform
from sphinx.util.osutil import relative_uri

# Files and folders are relative to the repository's root.
_linked: set[Path] = set()


def _page_of(path: Path) -> str:
    if path.parent == HEADERS:
        return page_of_header(path)
    if path == HEADERS:
        return page_of_header(HEADERS / "shardwise.h")
    _linked.add(path)
    return f"source/{path}"


class LinksToSources(SphinxTransform):
    default_priority = 410

    def apply(self) -> None:
        root, page = Path(self.env.srcdir), self.env.docname
        # MyST makes a download of a link to a file, and leaves one to a folder unresolved.
        kinds = addnodes.download_reference | addnodes.pending_xref
        for link in list(self.document.findall(lambda node: isinstance(node, kinds))):
            if link["reftype"] != "myst" or link["refdomain"] or link["reftarget"].startswith("#"):
                continue
            target = ((root / page).parent / link["reftarget"]).resolve()
            if target.exists():
                uri = relative_uri(page, f"{_page_of(target.relative_to(root))}.html")
                link.replace_self(nodes.reference("", "", *link[0], refuri=uri, internal=True))


def _code_page(app: Sphinx, path: Path) -> tuple[str, dict[str, str], str]:
    lexer = find_lexer_class_for_filename(path.name)
    text = (app.srcdir / path).read_text()
    code = app.builder.highlighter.highlight_block(
        text, lexer.aliases[0] if lexer else "none", force=True
    )
    return _page(path, code)


def _page(path: Path, body: str) -> tuple[str, dict[str, str], str]:
    title = escape(str(path))
    return f"source/{path}", {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def _pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    for path in sorted(_linked):
        if (app.srcdir / path).is_file():
            yield _code_page(app, path)
            continue
        items = []
        for file in sorted(filter(Path.is_file, (app.srcdir / path).iterdir())):
            name = escape(file.name)
            if b"\0" in file.read_bytes():
                items.append(f"<li>{name}</li>")
            else:
                items.append(f'<li><a href="{escape(path.name)}/{name}.html">{name}</a></li>')
                yield _code_page(app, path / file.name)
        yield _page(path, f"<ul>{''.join(items)}</ul>")


def setup(app: Sphinx) -> None:
    app.add_transform(LinksToSources)
    app.connect("html-collect-pages", _pages)
