"""The package's modules, and its subpackages, import each other in one direction only."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "python"


def import_graph(root):
    """Counts every import statement, also inside a function or under TYPE_CHECKING."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }
    known = {*paths, "shardwise._core"}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        package = ".".join(path.relative_to(root).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {each.name for each in node.names} & known
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{base}.{each.name}" for each in node.names)
                graph[module] |= {name if name in known else base for name in names} & known
    return graph


def test_no_module_is_in_a_cycle():
    graph = import_graph(SOURCE)
    assert "shardwise.torch._shard.grad_state" in graph["shardwise.torch._optim.driver"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_subpackage_is_in_a_cycle():
    def subpackage(module):
        return ".".join(module.split(".")[:3])

    sorter = graphlib.TopologicalSorter()
    for module, imported in import_graph(SOURCE).items():
        sorter.add(subpackage(module), *set(map(subpackage, imported)) - {subpackage(module)})
    sorter.prepare()


@pytest.mark.parametrize(
    "back",
    ["def f():\n    from . import a", "if TYPE_CHECKING:\n    from .a import A", "import p.a"],
)
def test_a_hidden_cycle_is_noticed(tmp_path, back):
    (tmp_path / "p").mkdir()
    (tmp_path / "p" / "a.py").write_text("from .b import f")
    (tmp_path / "p" / "b.py").write_text(back)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()
