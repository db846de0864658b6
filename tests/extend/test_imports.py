"""Plugins import only the public names of the core and of other plugins."""

import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = [
    marker.parent
    for directory in ("plugins", "plugins/upix-*", "upix_*")
    for marker in sorted(ROOT.glob(f"{directory}/upix_*/__init__.py"))
]
PUBLIC = {"upix", "upix.analysis", "upix.api", "upix.core", "upix.executors", "upix.graph"}
PUBLIC |= {plugin.name for plugin in PLUGINS}


def find_private_imports(source, own_package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imports = [(node.module, alias.name) for alias in node.names]
        else:
            continue
        for module, name in imports:
            package = module.partition(".")[0]
            if package in PUBLIC and package != own_package and not is_published(module, name):
                yield f"{module}:{name}"


def is_published(module, name):
    return module in PUBLIC and name in (None, *importlib.import_module(module).__all__)


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda plugin: plugin.name)
def test_a_plugin_imports_only_published_names(plugin):
    violations = {
        f"{file.name} imports {name}"
        for file in plugin.rglob("*.py")
        for name in find_private_imports(file.read_text(), plugin.name)
    }
    assert not violations


@pytest.mark.parametrize(
    "line",
    ["import upix.dcc", "from upix_kernels.rw import RW", "from upix_kernels import rw"],
)
def test_a_private_import_is_detected(line):
    assert list(find_private_imports(line, "upix_smc"))
