"""torch's private names stay in one module."""

import ast
from pathlib import Path

import torch
from torch.utils.data import dataloader

ROOT = Path(__file__).parents[1]
PACKAGES = ("backbones", "data_lmdb", "range_e3")
HOME = "backbones/kernels/torch_private.py"
# data_lmdb may not import backbones, and torch has no public way to stop a DataLoader's workers.
EXEMPT = {"data_lmdb": {"_shutdown_workers"}}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_members():
    """Of the objects that torch hands out, whose attributes the source does not spell as `torch.…`."""
    objects = [torch.zeros(1), torch.zeros(1).untyped_storage(), torch.nn.Module(), torch.ops.aten.add.Tensor]
    objects += [torch.optim.Optimizer, dataloader._MultiProcessingDataLoaderIter]
    return {name for each in objects for name in dir(each) if is_private(name)}


def private_names(source):
    tree, paths, from_torch = ast.parse(source), [], {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports = [alias for alias in node.names if (prefix + alias.name).split(".")[0] == "torch"]
            paths += [prefix + alias.name for alias in imports]
            from_torch.update(alias.asname or alias.name for alias in imports)
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    paths += [path for path in map(ast.unparse, attributes) if path.split(".")[0] in from_torch and "(" not in path]
    spelled = {part for path in paths for part in path.split(".") if is_private(part)}
    ours = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return spelled | ({node.attr for node in attributes} - ours) & private_members()


def test_the_search_finds_each_kind_of_private_name():
    found = private_names((ROOT / HOME).read_text())
    assert {"_foreach_copy_", "_pytree", "_cdata", "_schema", "_C", "_to_copy"} <= found
    assert private_names("from torch.utils._pytree import tree_map\nweight._version") == {"_pytree", "_version"}


def test_one_module_holds_the_private_names_of_torch():
    found = {}
    for package in PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            if names := private_names(path.read_text(encoding="utf-8")) - EXEMPT.get(package, set()):
                found[path.relative_to(ROOT).as_posix()] = names
    assert list(found) == [HOME], found
