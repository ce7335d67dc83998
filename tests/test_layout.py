import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "backbones": {"backbones"},
    "data_lmdb": {"data_lmdb"},
    "range_e3": {"range_e3", "backbones", "data_lmdb"},
    "scripts": {"range_e3", "backbones", "data_lmdb"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add((node.module or package).split(".")[0])
    ours = set(MAY_IMPORT) | {path.stem for path in (ROOT / "scripts").glob("*.py")}
    assert imported & ours and imported & ours <= MAY_IMPORT[package]
