"""Makes the sidebar from the lists of `docs/index.md`, which thus stays plain Markdown.

Each section of that page is a group, and the first link of each list item is one of its pages.
Sphinx warns of a page that is in no group.
"""

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.transforms import SphinxTransform


class GroupsToToctrees(SphinxTransform):
    default_priority = 400

    def apply(self) -> None:
        if self.env.docname != self.config.root_doc:
            return
        page, *groups = self.document.findall(nodes.section)
        for group in groups:
            items = group.findall(nodes.list_item)
            links = [item.next_node(addnodes.pending_xref) for item in items]
            page += addnodes.toctree(
                parent=self.env.docname,
                caption=group[0].astext(),
                rawcaption=group[0].astext(),
                entries=[(link.astext(), link["reftarget"]) for link in links],
                includefiles=[link["reftarget"] for link in links],
                hidden=True,
                glob=False,
            )


def setup(app: Sphinx) -> None:
    app.add_transform(GroupsToToctrees)
