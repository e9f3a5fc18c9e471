"""No module imports itself by way of others, not even for type checking or inside a function."""

import ast
import graphlib
import os
from pathlib import Path

import pytest

import onnx_poolgrad


def imports_of(package):
    """For each module under the folder, the modules there that it names in any import."""
    files = {}
    for folder, _, names in os.walk(package, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            parts = path.relative_to(package.parent).with_suffix("").parts
            files[".".join(parts).removesuffix(".__init__")] = path

    def named_by(statement):
        if isinstance(statement, ast.Import):
            return [alias.name for alias in statement.names]
        if isinstance(statement, ast.ImportFrom):
            assert not statement.level, "imports are absolute"
            inner = (f"{statement.module}.{alias.name}" for alias in statement.names)
            return [name if name in files else statement.module for name in inner]
        return []

    return {
        module: {name for node in ast.walk(ast.parse(path.read_bytes())) for name in named_by(node)}
        & files.keys()
        for module, path in files.items()
    }


def test_the_package_has_no_import_circle():
    imports = imports_of(Path(onnx_poolgrad.__file__).parent)
    assert "onnx_poolgrad.rewrites.pipeline" in graphlib.TopologicalSorter(imports).static_order()


@pytest.mark.parametrize(
    "source",
    ["import net.a", "if TYPE_CHECKING:\n    from net.a import A", "def f():\n    from net import a"],
)
def test_every_kind_of_import_counts(tmp_path, source):
    (package := tmp_path / "net").mkdir()
    (package / "a.py").write_text("from net.b import B")
    (package / "b.py").write_text(source)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_of(package)).prepare()
