"""PyTorch's private names are in one module, which says what is missing."""

import ast
import importlib
import sys
from pathlib import Path

import pytest
import torch

import shardwise
import shardwise.torch

LAYER = list(Path(shardwise.torch.__file__).parent.rglob("*.py"))


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_other_module_uses_a_private_name_that_it_has_not_defined():
    trees = {path: ast.parse(path.read_text()) for path in LAYER}
    nodes = [(path.name, node) for path, tree in trees.items() for node in ast.walk(tree)]
    others = [(name, node) for name, node in nodes if not name.endswith("compat.py")]
    ours = {node.name for _, node in others if isinstance(node, ast.FunctionDef)}
    ours |= {
        node.id
        for _, node in others
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    attributes = [(name, node) for name, node in others if isinstance(node, ast.Attribute)]
    ours |= {
        node.attr
        for _, node in attributes
        if ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store)
    }
    assert [
        f"{name}: {ast.unparse(node)}"
        for name, node in attributes
        if is_private(node.attr) and node.attr not in ours
    ] == []

    imports = [node for _, node in others if isinstance(node, ast.ImportFrom) and node.level == 0]
    names = [f"{node.module}.{each.name}" for node in imports for each in node.names]
    assert len(names) > 50
    assert [name for name in names if name.startswith("torch.") and "._" in name] == []


def test_a_release_that_lacks_some_is_an_error_that_names_them_all(monkeypatch):
    monkeypatch.delattr(torch._C, "_has_storage")
    monkeypatch.delattr(torch.autograd, "_is_checkpoint_valid")
    monkeypatch.delitem(sys.modules, "shardwise.torch._compat")
    lacks = r"lacks torch\.autograd\._is_checkpoint_valid, torch\._C\._has_storage, which"
    with pytest.raises(shardwise.UnavailableError, match=lacks):
        importlib.import_module("shardwise.torch._compat")
