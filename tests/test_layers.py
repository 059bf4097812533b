"""Imports point only backwards along the flow of data."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import sklearn_caat

ROOT = Path(sklearn_caat.__file__).parent
# Each layer may import only those before it.
LAYERS = [
    *("_ragged", "_validation", "_persistence", "_records", "_parsing", "_targets"),
    *("_model_selection", "_metrics", "_io", "cohort", "datasets", "_features", "features"),
    *("_networks", "_training", "_ensemble", "estimators", "baselines", "inspection"),
    *("evaluation", "cli", "__main__"),
]
FORBIDDEN_IMPORTS = {layer: {"torch", "skorch"} for layer in LAYERS[: LAYERS.index("_networks")]}
FORBIDDEN_IMPORTS["_networks"] = {"sklearn", "pandas", "skorch", "cohort", "_features"}
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def list_imports(module):
    """List what a module imports, inside functions too, as dotted names."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def find_module(name):
    """Find the module of this package that a dotted name comes from, if any."""
    for module, public_names in sklearn_caat._LAZY_IMPORTS.items():
        if name in [f"sklearn_caat.{public_name}" for public_name in public_names]:
            return f"sklearn_caat.{module}"
    candidates = name, name.rpartition(".")[0]
    return next((module for module in candidates if module in MODULES), None)


def get_layer(module):
    return module.split(".")[1]


GRAPH = {module: set(map(find_module, list_imports(module))) - {None} for module in MODULES}


def test_imports_follow_the_layers():
    violations = []
    for module, imported_modules in GRAPH.items():
        layer = get_layer(module)
        imported_layers = set(map(get_layer, imported_modules))
        libraries = {name.split(".")[0] for name in list_imports(module)}
        forbidden = {*LAYERS[LAYERS.index(layer) + 1 :], *FORBIDDEN_IMPORTS.get(layer, ())}
        violations += [(module, name) for name in (imported_layers | libraries) & forbidden]
    assert "sklearn_caat._networks" in GRAPH["sklearn_caat.estimators.embedder"]
    assert not violations


def test_no_package_imports_a_private_module_or_name_of_another():
    violations = []
    for module in MODULES:
        for name in list_imports(module):
            package, *parts = name.split(".")
            is_foreign = package == "sklearn_caat" and parts and parts[0] != get_layer(module)
            if is_foreign and any(part.startswith("_") for part in parts[1:]):
                violations.append((module, name))
    assert not violations


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(MODULES)


def test_no_private_name_of_a_dependency_is_imported():
    outside = {name for module in MODULES for name in list_imports(module)}
    outside = {name for name in outside if not name.startswith(("sklearn_caat", "__future__"))}
    assert not {name for name in outside if "._" in name}


@pytest.mark.parametrize(
    "arguments",
    [["-c", "import sklearn_caat; sklearn_caat.Cohort"], ["-m", "sklearn_caat", "--help"]],
)
def test_tables_and_help_do_not_wait_for_torch(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "sklearn_caat" in loaded
    assert "torch" not in loaded
