"""What import-linter can't see: names, and attributes."""

import ast
import importlib
from pathlib import Path

import pytest

import tdmarl
from tdmarl.algorithms import BUILT_IN, OffPolicyAlgorithm
from tdmarl.config._group_config import CHANNELS

ROOT = Path(tdmarl.__file__).parent
BUILT_INS = {
    kind.__module__ for kind in (*BUILT_IN.values(), OffPolicyAlgorithm, *CHANNELS.values())
}
FILES = [*(Path(importlib.import_module(name).__file__) for name in sorted(BUILT_INS))]
FILES += sorted((ROOT.parent / "recipes").glob("*.py"))


def nodes(file, kind):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_replace"  # a NamedTuple's


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_built_in_parts_and_recipes_use_only_public_names(file):
    for node in nodes(file, ast.ImportFrom):
        if node.module.startswith("tdmarl.") and node.module.split(".")[1] != file.parent.name:
            assert {name.name for name in node.names} <= set(
                importlib.import_module(node.module).__all__
            )
    if file.parent.name != "comm_models":  # a channel has helpers of its own
        others = (x for x in nodes(file, ast.Attribute) if ast.unparse(x.value) != "self")
        assert not [node.attr for node in others if is_private(node.attr)]


def test_no_package_reaches_for_anothers_private_attributes():
    defined, used = {}, []
    for file in ROOT.rglob("*.py"):
        package = file.relative_to(ROOT).parts[0]
        for node in nodes(file, ast.FunctionDef):
            defined.setdefault(node.name, set()).add(package)
        for node in nodes(file, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "super()"):
                used += [(node.attr, package)] * is_private(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.setdefault(node.attr, set()).add(package)
    assert [(name, user) for name, user in used if user not in defined.get(name, {user})] == []
